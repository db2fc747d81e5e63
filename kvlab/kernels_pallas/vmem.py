"""SHIM"""

from kvlab.kernels_pallas.blocks import on_chip_advice  # noqa: F401
