"""The one way of a call: a Request, and the two runners that take any Request."""
