"""Marks the cases of a test that CI leaves to `-m slow`."""

import itertools

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slowly(*cases):
    return [slow(*_spread(case)) for case in cases]


def sweep(*axes):
    """Every combination of the axes' values, whose tuples are spread. Just enough are quick to try each value once."""
    quick = {tuple(turn % len(axis) for axis in axes) for turn in range(max(map(len, axes)))}
    cases = []
    for places in itertools.product(*(range(len(axis)) for axis in axes)):
        values = (axis[place] for axis, place in zip(axes, places, strict=True))
        case = tuple(part for value in values for part in _spread(value))
        cases.append(case if places in quick else slow(*case))
    return cases


def _spread(value):
    return value if isinstance(value, tuple) else (value,)
