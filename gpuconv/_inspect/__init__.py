"""What can be done before a call: explain and precompile."""
