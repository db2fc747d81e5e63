"""SHIM"""

from kvlab.retention.budgets import CALIBRATION_SHARE as KEPT  # noqa: F401
from kvlab.retention.budgets import Shares, head_budgets, normalised, shares_by_threshold  # noqa: F401
