"""SHIM"""

from kvlab.configs.yaml_text import parse_yaml  # noqa: F401
