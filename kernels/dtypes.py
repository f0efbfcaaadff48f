"""The floating-point types that arrays may have."""

STORED_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

EXPONENT_FIELDS = {4: (23, 2.0**23 + 127), 8: (52, 2.0**52 + 1023)}
"""By size: where a float's exponent starts, and what to add to a whole number n for its low bits to be that of 2^n."""


def is_half(dtype: str) -> bool:
    return STORED_SIZES[dtype] == 2


def computing_size(dtype: str) -> int:
    """The bytes of a number in registers and in the workspace: 16-bit types are for storage only."""
    return max(STORED_SIZES[dtype], 4)
