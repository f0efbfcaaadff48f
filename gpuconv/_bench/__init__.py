"""Private: the benchmark behind `gpuconv bench`."""
