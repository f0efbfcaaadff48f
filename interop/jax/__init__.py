"""jax arrays, through one primitive."""
