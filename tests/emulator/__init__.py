"""Runs unchanged CUDA source on the host, behind a stand-in for CuPy."""
