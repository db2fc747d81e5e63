"""SHIM"""

from kvlab.configs.attention import (
    Rope,  # noqa: F401
    RopeScaling,  # noqa: F401
)
