"""SymmetricContraction: its basis, its Form and its shapes."""
