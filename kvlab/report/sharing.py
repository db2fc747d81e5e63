"""SHIM"""

from kvlab.report.provenance import shareable  # noqa: F401
