"""The tests of jax run only where it is installed."""

from importlib.util import find_spec

collect_ignore = [] if find_spec("jax") else ["test_jax.py"]
