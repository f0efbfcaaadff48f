"""A whole step, from positions to forces: Forms composed, reversed, fused into phases, and placed in one arena."""
