"""What the generator hands to a back end: Kernels, and the Plan that orders their launches."""
