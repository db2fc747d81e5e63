"""SHIM"""

from kvlab.configs.sections import SamplingConfig  # noqa: F401
