"""The kernels of a Form's paths: the loop over a node's edges, and the packing around it."""
