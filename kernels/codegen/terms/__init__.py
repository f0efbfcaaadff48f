"""The kernels of the terms that define one operand by others."""
