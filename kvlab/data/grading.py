"""SHIM"""

from kvlab.problems.grading import is_correct  # noqa: F401
