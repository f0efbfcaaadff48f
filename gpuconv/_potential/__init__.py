"""A whole interatomic potential: its layers as data, their file, and the Program that they are lowered to."""
