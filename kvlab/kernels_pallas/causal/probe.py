"""The small call on which a causal attention kernel is checked at first use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.kernels_pallas.blocks import TpuBlocks
from kvlab.kernels_pallas.probe import Probe, largest_blocks, normal, packed_ids, ragged_length


@dataclass(frozen=True)
class CausalProbe(Probe):
    operation = "causal_attention"

    time: int
    heads: int
    groups: int
    key: int
    value: int
    has_past: bool
    has_window: bool
    has_sinks: bool
    is_long: bool  # whether it stands for rows on which a TPU doubles its blocks

    @classmethod
    def like(
        cls, q: Array, k: Array, v: Array, window: int | None, has_sinks: bool
    ) -> "CausalProbe":
        (_, time, heads, key), groups, table = q.shape, min(k.shape[2], 2), largest_blocks()
        return cls(
            jnp.result_type(q, k, v, float).name,
            time=ragged_length(time, 128, table.causal_tokens),
            heads=heads // k.shape[2] * groups,
            groups=groups,
            key=key,
            value=v.shape[3],
            has_past=k.shape[1] > time,
            has_window=window is not None,
            has_sinks=has_sinks,
            is_long=time >= table.causal_long_row,
        )

    def inputs(self, random: np.random.Generator) -> tuple:
        length = self.time + 150 * self.has_past
        return (
            normal(random, (2, self.time, self.heads, self.key), self.dtype),
            normal(random, (2, length, self.groups, self.key), self.dtype),
            normal(random, (2, length, self.groups, self.value), self.dtype),
            *[3 + normal(random, (self.heads,), "float32")] * self.has_sinks,
        )

    def call(self, function: Callable[..., Any], backend: str, *inputs: Any) -> Any:
        q, k, v, *sinks = inputs
        return function(
            q,
            k,
            v,
            segment_ids=None if backend == "cudnn" else packed_ids(*k.shape[:2]),
            # So short that one token more or less stands out from bf16's rounding.
            window=self.time // 7 if self.has_window else None,
            sink_logits=sinks[0] if sinks else None,
        )

    def blocks(self, table: Any) -> Any:
        doubles = self.is_long and isinstance(table, TpuBlocks)
        return replace(table, causal_long_row=self.time) if doubles else table
