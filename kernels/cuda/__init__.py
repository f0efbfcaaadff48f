"""The CUDA back end: source text through CuPy."""
