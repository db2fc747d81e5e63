"""SHIM"""

from kvlab.configs.variants import (
    HYBRIDS,  # noqa: F401
    declare,  # noqa: F401
)
