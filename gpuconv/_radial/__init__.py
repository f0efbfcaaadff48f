"""What stands in for per-edge weights: Radial and RadialTable."""
