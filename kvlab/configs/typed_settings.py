"""SHIM"""

from kvlab.configs.fields import (
    annotation_of,  # noqa: F401
    constructed,  # noqa: F401
    converted,  # noqa: F401
    setting_names,  # noqa: F401
    types_in,  # noqa: F401
)
