"""Parameters that repeat a test on further cases, for which CI has no time."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def seeds(always, in_all):
    return [*range(always), *map(thorough, range(always, in_all))]
