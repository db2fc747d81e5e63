"""Helpers that read and check a benchmark's output."""

import json
import math

import matplotlib.image
import pytest

# One worker runs all the cases, so that they share their models and compiled programs.
MARKS = [pytest.mark.benchmarks, pytest.mark.xdist_group("benchmarks")]


def rows_of(path):
    return json.loads(path.read_text())["rows"]


def assert_positive(numbers, names):
    """Asserts that a dictionary has exactly these names, each with a finite positive number."""
    assert set(numbers) == set(names)
    assert all(0 < x < math.inf for x in numbers.values()), numbers


def assert_drawn(path):
    """Asserts that a PNG has coloured marks, which empty axes do not."""
    pixels = matplotlib.image.imread(path)[..., :3]
    assert (pixels.max(axis=-1) - pixels.min(axis=-1) > 0.2).sum() > 100
