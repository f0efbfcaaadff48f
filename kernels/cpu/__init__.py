"""The CPU back end: explicit vectors through llvmlite."""
