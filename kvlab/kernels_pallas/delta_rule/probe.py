"""The small call on which a delta rule kernel is checked at first use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.kernels_pallas.probe import Probe, largest_blocks, normal, packed_ids, ragged_length


@dataclass(frozen=True)
class DeltaRuleProbe(Probe):
    operation = "gated_delta_rule"

    time: int
    heads: int
    key: int
    value: int
    decays_by_channel: bool  # as KDA does; Gated DeltaNet has one decay for each head

    @classmethod
    def like(cls, q: Array, k: Array, v: Array, g: Array) -> "DeltaRuleProbe":
        (_, time, heads, key), table = k.shape, largest_blocks()
        if time > 1:  # a single token's kernel takes several heads together, so it keeps them all
            grid_step = table.delta_chunk * table.delta_chunks
            time = (
                grid_step + 70 if time > grid_step else ragged_length(time, 16, table.delta_chunk)
            )
            heads = min(heads, 2)
        dtype = "bfloat16" if jnp.result_type(q, k, v, float) == jnp.bfloat16 else "float32"
        return cls(dtype, time, heads, key, v.shape[3], g.ndim == 4)

    def inputs(self, random: np.random.Generator) -> tuple:
        tokens = (2, self.time, self.heads)
        q, k = (normal(random, (*tokens, self.key), "float32") for _ in "qk")
        q, k = ((x / np.linalg.norm(x, axis=3, keepdims=True)).astype(self.dtype) for x in (q, k))
        v = normal(random, (*tokens, self.value), self.dtype)
        # Mostly mild, so that the state lasts for several chunks, and now and then steep.
        g = -np.exp(normal(random, k.shape if self.decays_by_channel else tokens, "float32", 2) - 5)
        state = normal(random, (2, self.heads, self.key, self.value), "float32")
        return q, k, v, g, random.random(tokens, np.float32), state

    def call(self, function: Callable[..., Any], backend: str, *inputs: Any) -> Any:
        ids = packed_ids(2, self.time) if self.time > 1 else None
        return function(*inputs[:5], initial_state=inputs[5], segment_ids=ids)
