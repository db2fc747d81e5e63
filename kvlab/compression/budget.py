"""SHIM"""

from kvlab.compression.source import cached_values  # noqa: F401
