"""SHIM"""

from kvlab.compression.pipeline import saved_stage  # noqa: F401
