"""SHIM"""

from kvlab.errors import (
    PrintableStream,  # noqa: F401
    escape_record,  # noqa: F401
    printable,  # noqa: F401
)
