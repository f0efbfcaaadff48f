"""All that depends on sizes or keeps state: scratch, caches, and the launch of a call."""
