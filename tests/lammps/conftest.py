"""These tests run in the Python that has LAMMPS, which `make test-lammps` installs."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("lammps") else ["test_*.py"]
