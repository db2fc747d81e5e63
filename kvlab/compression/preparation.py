"""SHIM"""

from kvlab.compression.distillation import prepare  # noqa: F401
from kvlab.compression.text import CALIBRATION_TOKENS, TOKENS_PER_CHANNEL, Calibration  # noqa: F401
