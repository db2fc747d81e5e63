"""SHIM"""

from kvlab.retention.by_name import must_keep_prompt, on_equal_terms  # noqa: F401
