"""Every Python that the tests start imports this, as conftest.py puts its folder on PYTHONPATH."""

import gc

# By default a tenth of the time goes in searching torch's and jax's objects for cycles, again and again.
gc.set_threshold(100_000, 10, 10)
