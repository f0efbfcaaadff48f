"""Graph, and the ways to find its edges."""
