"""SHIM"""

from kvlab.configs.sections import MoEConfig  # noqa: F401
