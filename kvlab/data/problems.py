"""SHIM"""

from kvlab.problems.reading import Problem, read_problems, read_sets  # noqa: F401
