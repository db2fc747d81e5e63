"""The small call on which a grouped product's kernel is checked at first use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from kvlab.kernels_pallas.padding import power_of_two
from kvlab.kernels_pallas.probe import Probe, largest_blocks, normal

_SHARES = (0.45, 0.0, 0.02, 0.5)  # of the rows, by group: one is empty, and some rows are in none


@dataclass(frozen=True)
class GroupedProbe(Probe):
    operation = "grouped_matmul"

    weight_dtype: str
    rows: int
    width: int
    outputs: int

    @classmethod
    def like(cls, x: Array, weights: Array) -> "GroupedProbe":
        side = largest_blocks().grouped
        rows = len(_SHARES) * min(power_of_two(len(x) // len(weights), 128), side) - 6
        # Two whole tiles, and as much of a third as the real matrix has of its last.
        width, outputs = (min(size, 2 * side + size % side) for size in weights.shape[1:])
        return cls(x.dtype.name, weights.dtype.name, rows, width, outputs)

    def inputs(self, random: np.random.Generator) -> tuple:
        shape = (len(_SHARES), self.width, self.outputs)
        return (
            normal(random, (self.rows, self.width), self.dtype),
            normal(random, shape, self.weight_dtype, self.width**-0.5),
            (self.rows * np.array(_SHARES)).astype(np.int32),
        )

    def call(self, function: Callable[..., Any], backend: str, *inputs: Any) -> Any:
        return function(*inputs)
