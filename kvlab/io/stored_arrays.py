"""SHIM"""

from kvlab.io.array_files import (
    Arrays,  # noqa: F401
    read_part,  # noqa: F401
    store_once,  # noqa: F401
)
