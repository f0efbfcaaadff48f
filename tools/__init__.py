"""Scripts for maintainers. They are not installed."""
