"""torch tensors, through one operator."""
