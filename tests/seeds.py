"""Shares a property test's seeds among `make test`, CI and `make test-all`."""

import pytest


def tiered(quick, slow, slowest, end):
    """Returns three ranges of seeds as parameters. Each argument is where one of them begins."""
    return [
        range(quick, slow),
        pytest.param(range(slow, slowest), marks=pytest.mark.slow),
        pytest.param(range(slowest, end), marks=[pytest.mark.slow, pytest.mark.slowest]),
    ]
