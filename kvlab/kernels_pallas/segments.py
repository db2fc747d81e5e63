"""SHIM"""

from kvlab.kernels_pallas.padding import renumber  # noqa: F401
