"""SHIM"""

from kvlab.retention.base import check_number  # noqa: F401
