"""The two forms of attention logits in decoding: plain dot products, and rebuilt LRKV keys.

A cached array is [batch, group, width, slot]. Consecutive heads share a group, and an array
with one group is shared by all heads. The slot axis is last because a TPU pads the last axis
to 128 lanes, which would make a rank of 46 cost as much as a whole head.

A `mask` hides the slots at which it is False. Those must still hold finite numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from kvlab.kernels_pallas.decode.quantized import Cached

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

Leaf = Callable[[Any], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spans:
    """Where each KV head's slots lie in a pool, whose arrays are [batch, shard, width, slot].

    Consecutive KV heads (groups) share a shard. On a CPU, bfloat16 may be pooled as uint16 bits.
    """

    offsets: Int[Array, " group"]  # of each head's first slot. `longest` more must be in the pool.
    longest: int = field(metadata={"static": True})  # no head has more slots
    alignment: int = field(default=1, metadata={"static": True})  # divides every offset


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DotScores:
    """Queries and cached key parts whose logits are a sum of dot products.

        logit = key_scale * sum over i of queries[i] . keys[i]

    The queries are already multiplied by the softmax scale.
    """

    queries: tuple[Float[Array, "batch head width"], ...]
    keys: tuple[Cached, ...]
    key_scale: Float[Array, "batch group 1 slot"] | None = None
    mask: Bool[Array, "batch group 1 slot"] | None = None

    def map(self, query: Leaf, cached: Leaf, weight: Leaf) -> DotScores:
        """Maps `query` over the queries and `cached` over the KV cache arrays."""
        return DotScores(
            tuple(map(query, self.queries)),
            tuple(map(cached, self.keys)),
            None if self.key_scale is None else cached(self.key_scale),
            None if self.mask is None else cached(self.mask),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RebuiltScores:
    """Queries and low-rank key factors, from which the kernel rebuilds keys block by block.

    LRKV needs this with RoPE, because the rotation does not commute with `up`:

        k = shared + up residual, RMS-normed if there is a gain
        logit = query . (k cos(angle)) + turned_query . (k sin(angle))

    with angle = position * frequency. That is the product with the rotated key when
    `turned_query` is the query with each pair (a, b) replaced by (b, -a).
    """

    query: Float[Array, "batch head key"]
    turned_query: Float[Array, "batch head key"]
    shared: Cached  # [batch, 1, key, slot]
    residual: Cached  # [batch, group, rank, slot]
    positions: Int[Array, "batch 1 1 slot"]
    up: Float[Array, "group key rank"]
    frequencies: Float[Array, "1 key 1"]
    gain: Float[Array, "1 key 1"] | None = None
    epsilon: float = field(default=1e-6, metadata={"static": True})
    mask: Bool[Array, "batch group 1 slot"] | None = None

    @property
    def queries(self) -> tuple[Array, ...]:
        return self.query, self.turned_query

    @property
    def keys(self) -> tuple[Cached, ...]:
        return self.shared, self.residual

    def map(self, query: Leaf, cached: Leaf, weight: Leaf) -> RebuiltScores:
        """Maps `query` over queries, `cached` over KV cache arrays and `weight` over weights."""
        return replace(
            self,
            query=query(self.query),
            turned_query=query(self.turned_query),
            shared=cached(self.shared),
            residual=cached(self.residual),
            positions=cached(self.positions),
            up=weight(self.up),
            frequencies=weight(self.frequencies),
            gain=None if self.gain is None else weight(self.gain),
            mask=None if self.mask is None else cached(self.mask),
        )


Scores = DotScores | RebuiltScores
Values = tuple[Cached, ...] | None  # None: the first key part serves as the values too


def value_parts(scores: Scores, values: tuple[Any, ...] | None) -> tuple[Any, ...]:
    return scores.keys[:1] if values is None else values


def unchanged(x: Any) -> Any:
    return x
