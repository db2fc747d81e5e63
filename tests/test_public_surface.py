"""SHIM"""

from tests.cli.support import commands  # noqa: F401
