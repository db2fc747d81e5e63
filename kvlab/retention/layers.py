"""SHIM"""

from kvlab.retention.base import evicting_layers  # noqa: F401
