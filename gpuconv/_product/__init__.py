"""TensorProduct: its description, its Form and its shapes."""
