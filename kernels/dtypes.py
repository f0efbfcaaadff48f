"""The floating-point types that arrays may have."""

STORED_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def is_half(dtype: str) -> bool:
    return STORED_SIZES[dtype] == 2


def computing_size(dtype: str) -> int:
    """The bytes of a number in registers and in the workspace: 16-bit types are for storage only."""
    return max(STORED_SIZES[dtype], 4)
