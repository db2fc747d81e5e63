"""Published peak FLOP/s and memory of accelerators, keyed by JAX's `device_kind`."""

from typing import NamedTuple


class Chip(NamedTuple):
    peak_tflops: float  # dense bf16
    memory_gib: float


CHIPS = {
    "TPU v4": Chip(275, 32),
    "TPU v5 lite": Chip(197, 16),
    "TPU v5": Chip(459, 95),
    "TPU v5p": Chip(459, 95),
    "TPU v6 lite": Chip(918, 32),
    "NVIDIA A100-SXM4-40GB": Chip(312, 40),
    "NVIDIA A100-SXM4-80GB": Chip(312, 80),
    "NVIDIA H100 80GB HBM3": Chip(989, 80),
    "NVIDIA H200": Chip(989, 141),
}
