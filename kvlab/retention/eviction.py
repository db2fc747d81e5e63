"""Tracks one softmax layer's per-token statistics, and evicts tokens from its KV cache."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention import Context, SlotCache, SoftmaxAttention
from kvlab.kernels_pallas.products import einsum
from kvlab.retention.base import Policy, Slots


class EvictingRows(NamedTuple):
    """The per-row inputs of an eviction."""

    now: Int[Array, " batch"]  # the next position
    prompt_length: Int[Array, " batch"]
    full: Bool[Array, " batch"]  # only these evict


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlotStats:
    """The statistics that an eviction policy needs about one layer's cached tokens."""

    per_slot: SlotCache  # in the same slot order as the layer's KV cache
    queries: Float[Array, "batch latest head key"] | None
    sink_inputs: Float[Array, "batch sink width"] | None

    @classmethod
    def empty(
        cls, layer: SoftmaxAttention, policy: Policy, batch: int, capacity: int
    ) -> "SlotStats":
        kinds = {"position": jnp.int32, "token": jnp.int32}
        kinds |= dict.fromkeys(policy.needs & {"mass", "rating"}, jnp.float32)
        shape = (1, 1, layer.independent_groups, 1)
        per_slot = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in kinds.items()}
        queries = sinks = None
        if "queries" in policy.needs:
            query = layer.shapes_of(type(layer).queries)
            queries = jnp.zeros((batch, policy.queries_kept, *query.shape[2:]), query.dtype)
        if policy.moves_sinks:
            sinks = jnp.zeros((batch, policy.sinks, layer.config.width), layer.config.dtype)
        return cls(SlotCache.empty(per_slot, batch, capacity), queries, sinks)

    def record(
        self, context: Context, tokens: Array, rating: Array, taps: dict[str, Array]
    ) -> "SlotStats":
        """Adds statistics for the right-padded tokens that the layer has just cached."""
        batch, groups = self.per_slot.parts["position"].shape[:2]
        new = {"position": context.positions, "token": tokens, "rating": rating, "mass": 0 * tokens}
        entries = {
            name: jnp.repeat(new[name][..., None, None], groups, axis=2).astype(x.dtype)
            for name, x in self.per_slot.parts.items()
        }
        per_slot, queries, sinks = (
            self.per_slot.append(entries, context),
            self.queries,
            self.sink_inputs,
        )
        if "mass" in per_slot.parts:
            mass = taps["mass"].reshape(batch, groups, -1, per_slot.capacity).sum(2, keepdims=True)
            per_slot = replace(
                per_slot, parts=per_slot.parts | {"mass": per_slot.parts["mass"] + mass}
            )
        if queries is not None:
            count, both = queries.shape[1], jnp.concatenate([queries, taps["queries"]], axis=1)
            latest = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, count))
            queries = latest(both, context.lengths)
        if sinks is not None:
            places = jnp.where(context.segment_ids != 0, context.positions, sinks.shape[1])
            sinks = sinks.at[jnp.arange(batch)[:, None], places].set(taps["inputs"], mode="drop")
        return SlotStats(per_slot, queries, sinks)

    def evict(
        self,
        layer: SoftmaxAttention,
        cache: SlotCache,
        policy: Policy,
        rows: EvictingRows,
        only_one: bool,
    ) -> tuple["SlotStats", SlotCache, Bool[Array, " batch"]]:
        """Evicts the lowest-scoring unprotected tokens from the rows that are full.

        Returns the statistics, the cache, and which rows lost a token with an infinite score.
        """
        slots = self._slots(layer, cache, policy, rows)
        scores = jnp.broadcast_to(policy.score(slots), slots.positions.shape)
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
        move: Any
        if only_one:  # in place: the last slot fills the hole
            free = slots.filled & ~slots.protected
            worst = free & (scores == jnp.where(free, scores, jnp.inf).min(axis=2, keepdims=True))
            hole = jnp.argmin(jnp.where(worst, slots.positions, slots.now), axis=2)
            stays = jnp.arange(cache.capacity) != hole[..., None]
            move = lambda x: x.without(hole, rows.full)  # noqa: E731
        else:
            protected = jnp.sum(slots.protected & slots.filled, axis=2, keepdims=True)[:, :1]
            keep = jnp.minimum(jnp.maximum(policy.keep(slots), protected), slots.budget - 1)
            keep = jnp.where(rows.full, keep[:, 0, 0], cache.lengths)
            tier = slots.filled * (1 + slots.protected)
            rank = jnp.argsort(jnp.lexsort((slots.positions, scores, tier))[..., ::-1])
            stays = rank < keep[:, None, None]
            order = jnp.argsort(~stays, stable=True)
            move = lambda x: x.reordered(order, keep)  # noqa: E731
        lost = rows.full & jnp.any(slots.filled & ~stays & (scores == jnp.inf), axis=(1, 2))
        cache = move(cache)
        if self.sink_inputs is not None:
            # RoPE sees only distances, so moving the sinks up to the window closes the gap. They
            # are recomputed from their inputs, so rounding errors do not accumulate.
            positions = (rows.now - cache.lengths)[:, None] + jnp.arange(policy.sinks)
            cache = cache.with_first(layer.compress(self.sink_inputs, positions), positions)
        return replace(self, per_slot=move(self.per_slot)), cache, lost

    def _slots(
        self, layer: SoftmaxAttention, cache: SlotCache, policy: Policy, rows: EvictingRows
    ) -> Slots:
        per_slot = {name: x[:, :, 0] for name, x in self.per_slot.parts.items()}
        positions, now = per_slot["position"], rows.now[:, None, None]
        budget, first, window = policy.limits(rows.prompt_length[:, None, None])
        window = jnp.minimum(window, budget - 1 - first)  # the new token then counts towards it
        keys = logits = None
        if policy.needs & {"keys", "queries"}:
            keys = jnp.moveaxis(layer.expand(*cache.read())[0], 1, 2)
            if self.queries is not None:
                batch, count, _, width = self.queries.shape
                queries = self.queries.reshape(batch, count, keys.shape[1], -1, width)
                logits = layer.scale * einsum("bqghk,bgsk->bghqs", queries, keys, keys.dtype)
                logits = logits.reshape(*positions.shape[:2], -1, *logits.shape[3:])
            keys = keys[:, :: keys.shape[1] // layer.num_key_heads]  # without a mesh's copies
            keys = keys.reshape(*positions.shape[:2], -1, *keys.shape[2:])
        return Slots(
            positions=positions,
            tokens=per_slot["token"],
            filled=cache.filled[:, None],
            protected=(positions < first) | (positions >= now - window),
            now=now,
            budget=budget,
            mass=per_slot.get("mass"),
            rating=per_slot.get("rating"),
            keys=keys,
            logits=logits,
        )
