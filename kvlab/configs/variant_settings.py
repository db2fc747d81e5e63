"""SHIM"""

from kvlab.configs.variants import (
    SECTIONS,  # noqa: F401
    check_definition,  # noqa: F401
    section_of,  # noqa: F401
)
