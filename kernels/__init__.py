"""Private: turns a Form into machine code and runs it."""
