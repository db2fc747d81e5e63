"""SHIM"""

from kvlab.problems import Problem  # noqa: F401
from kvlab.problems.reading import read_problems, read_sets  # noqa: F401
