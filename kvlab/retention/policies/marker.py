"""SHIM"""

from kvlab.retention.policies.dynts import answer_start, automaton  # noqa: F401
