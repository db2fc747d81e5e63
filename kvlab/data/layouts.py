"""SHIM"""

from kvlab.problems.layouts import Layout  # noqa: F401
