"""SHIM"""

from kvlab.kernels_pallas.products import cos_sin  # noqa: F401
