"""SHIM"""

from kvlab.configs.sections import (
    DataConfig,  # noqa: F401
    TrainConfig,  # noqa: F401
)
