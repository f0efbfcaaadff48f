"""Turns a Form into a Plan and its Kernels."""
