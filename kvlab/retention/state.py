"""Builds a layer's empty cache, and the state that an eviction policy keeps beside it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from kvlab.attention import Attention, SlotCache, SoftmaxAttention
from kvlab.attention.cache.headwise import HeadwiseCache
from kvlab.attention.summary import Summary
from kvlab.errors import KvlabError
from kvlab.retention.base import Policy, evicting_layers
from kvlab.retention.eviction import RowState, evict
from kvlab.retention.statistics import Observed, with_statistics
from kvlab.retention.two_caches import TwoCachePolicy


def empty_layer(
    layer: Attention,
    batch: int,
    capacity: int,
    policy: Policy | None,
    cache_dtype: str | None,
    has_summary: bool = False,
) -> tuple[Any, Observed | None]:
    """Returns a layer's empty cache, and the policy's state for it if the policy evicts there."""
    if isinstance(policy, TwoCachePolicy):
        cache, _ = empty_layer(layer, batch, capacity, None, policy.full_dtype(cache_dtype))
        if isinstance(layer, SoftmaxAttention) and not layer.config.window:
            rating = jnp.zeros((batch, layer.independent_groups, 1, capacity), jnp.bfloat16)
            cache = replace(cache, stats={"rating": rating})
        return cache, None
    cache = layer.init_cache(batch, capacity)
    if not isinstance(layer, SoftmaxAttention):
        return cache, None
    if cache_dtype is not None:
        cache = layer.quantized(cache, cache_dtype, policy is not None)
    if policy is None or layer.config.window:
        return cache, None
    cache, observed = with_statistics(layer, cache, policy)
    if has_summary:
        observed["summary"] = Summary.empty(batch, *layer.expanded_shape)
    if policy.allocation == "head" and layer.stores_heads_apart:
        cache = HeadwiseCache.like(cache, layer.independent_groups)
    return cache, observed


def empty_small_layer(
    layer: SoftmaxAttention, batch: int, capacity: int, cache_dtype: str | None
) -> SlotCache:
    """Returns an empty cache for the slots that each group of heads chooses from a full one."""
    cache = layer.init_cache(batch, capacity)
    return cache if cache_dtype is None else layer.quantized(cache, cache_dtype, evicts=True)


def check_rewrite(model: Any, policy: Policy, memory: Any, batch: int) -> None:
    """Traces an eviction in each kind of layer, to refuse a rewrite that one cannot store."""
    capacity = min(int(policy.limits(model.config.context)[0]), 1 << 16)

    def trace(layer: SoftmaxAttention, memory: Any) -> None:
        cache, observed = empty_layer(layer, batch, capacity, policy, None)
        ones = jnp.ones(batch, jnp.int32)
        rows = RowState(ones, ones, policy.layer_memory(memory, layer.config.index))
        evict(layer, cache, observed or {}, policy, rows, cache.head_lengths, ones > 0, False)

    for layer in {type(x): x for x in evicting_layers(model).values()}.values():
        jax.eval_shape(trace, layer, memory)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RatingMemory:
    """The pytree that `Policy.rate` carries, split into per-row arrays and shared ones.

    A row's own arrays lead with the batch axis, and move with that row. Shared ones, such as a
    predictor's weights, never change.
    """

    per_row: dict[int, Array]  # by their place among the pytree's leaves
    shared: dict[int, Array]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def begin(cls, policy: Policy, model: Any, batch: int) -> "RatingMemory":
        """Returns the policy's initial memory, and refuses one that cannot move with its rows."""
        value = policy.begin(model, batch)
        leaves, structure = jax.tree.flatten(value)
        wider = jax.tree.leaves(policy.begin(model, batch + 1)) if leaves else []
        shapes = [(np.shape(x), np.shape(y)) for x, y in zip(leaves, wider, strict=False)]
        per_row = {i: leaves[i] for i, (x, y) in enumerate(shapes) if x != y}
        shared = {i: x for i, x in enumerate(leaves) if i not in per_row}
        lead = all((x[:1], y) == ((batch,), (batch + 1, *x[1:])) for x, y in shapes if x != y)
        lead &= len(wider) == len(leaves)
        if not (lead and _rating_keeps(shared.keys(), value, policy, model, batch)):
            raise KvlabError(
                f"The state of {type(policy).__name__} cannot move with its rows. In `begin`, make "
                "the batch the first axis of every array that depends on it or that `rate` "
                "changes, such as a random key for each row. `rate` must pass on the rest."
            )
        return cls(per_row, shared, structure)

    @property
    def value(self) -> Any:
        leaves = self.per_row | self.shared
        return jax.tree.unflatten(self.structure, [leaves[index] for index in sorted(leaves)])

    def updated(self, value: Any, rows: Bool[Array, " batch"]) -> "RatingMemory":
        """Returns the memory with the state that `rate` returned, in the given rows only."""
        leaves = jax.tree.leaves(value)
        per_row = {i: jnp.where(rows, leaves[i].T, x.T).T for i, x in self.per_row.items()}
        return replace(self, per_row=per_row)


def _rating_keeps(
    shared: Collection[int], value: Any, policy: Policy, model: Any, batch: int
) -> bool:
    """Returns whether `rate` passes on the pytree's structure and these leaves unchanged."""
    if not policy.rates_hidden_states:
        return True
    unchanged = []

    def trace(value: Any) -> None:
        hidden = jnp.zeros((batch, 1, model.config.width), model.dtype)
        old, structure = jax.tree.flatten(value)
        for in_prompt in (True, False):
            _, new = policy.rate(value, hidden, jnp.zeros((batch, 1), jnp.int32), in_prompt)
            leaves, after = jax.tree.leaves(new), cast(object, jax.tree.structure(new))
            unchanged.append(after == structure and all(leaves[i] is old[i] for i in shared))

    jax.eval_shape(trace, value)
    return all(unchanged)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PolicyState:
    """A policy's state for each row."""

    prompt_length: Int[Array, " batch"]  # up to the end of the latest prompt or turn
    lost_answer: Bool[Array, " batch"]  # whether a token with an infinite score was evicted
    had_nan_scores: Bool[Array, " batch"]  # or a rewrite gave NaN, or a prompt did not fit
    observed: dict[int, Observed]  # by layer
    memory: RatingMemory
    # Each row's budget in tokens, where a share is of a text that is scored, not of its prompt.
    budget: Int[Array, " batch"] | None = None
