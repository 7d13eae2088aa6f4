import pytest


def sized(quick=(), slow=(), release=()):
    """A test's parameters, by the suite that runs each."""
    marked = [(slow, pytest.mark.slow), (release, pytest.mark.release)]
    return [*quick, *(pytest.param(x, marks=mark) for values, mark in marked for x in values)]
