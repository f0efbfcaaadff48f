"""Decisions that come before any code: sweeps over the edges, passes over the paths, and layouts in memory."""
