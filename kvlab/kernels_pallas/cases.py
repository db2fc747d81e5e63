"""SHIM"""

from benchmarks.kernels.cases import causal, decode, delta_rule, grouped  # noqa: F401
