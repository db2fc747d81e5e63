"""Evicts from one softmax layer's KV cache the tokens that a policy scores lowest."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from kvlab.attention import SlotCache, SoftmaxAttention
from kvlab.attention.cache.headwise import PooledCache
from kvlab.attention.cache.moves import repeated
from kvlab.attention.summary import Tokens
from kvlab.errors import KvlabError, unknown
from kvlab.kernels_pallas.products import einsum
from kvlab.retention.base import Policy, Rewrite, Slots
from kvlab.retention.budgets import limits_with
from kvlab.retention.statistics import Observed

_MAX_BIAS = 1e4  # enough to hide a slot, while an infinity would give NaN in a kernel's products


class RowState(NamedTuple):
    """What a policy knows of each row, apart from its slots."""

    now: Int[Array, " batch"]  # the next position
    prompt_length: Int[Array, " batch"]
    memory: Any  # the policy's own state
    budget: Int[Array, " batch"] | None = None  # in place of the policy's


class Evicted(NamedTuple):
    """A layer's cache after an eviction, and the rows in which something went wrong."""

    cache: SlotCache
    observed: Observed
    lost_answer: Bool[Array, " batch"]  # whether a token with an infinite score went
    had_nan_scores: Bool[Array, " batch"]  # or NaN from `Policy.rewrite`


def evict(
    layer: SoftmaxAttention,
    cache: SlotCache,
    observed: Observed,
    policy: Policy,
    rows: RowState,
    budget: Int[Array, "batch group"],
    evicting: Bool[Array, " batch"],
    is_decoding: bool,
) -> Evicted:
    """Frees slots in the `evicting` rows, so that each head is under its `budget`."""
    in_place = is_decoding and policy.evicts_in_place
    if isinstance(cache, PooledCache) and (policy.rewrites or not in_place):
        opened = cache.opened(cache.capacity)
        found = evict(layer, opened, observed, policy, rows, budget, evicting, is_decoding)
        return found._replace(cache=cache.holding(found.cache))
    slots = slots_of(layer, cache, observed, policy, rows)
    scores, free = scores_of(policy, slots), slots.filled & ~slots.protected
    lengths = cache.head_lengths
    if in_place:
        lowest, hole = _lowest(scores, slots.positions, free)
        full = evicting[:, None] & (lengths >= budget)
        goes = full[..., None] & (jnp.arange(cache.capacity) == hole[..., None])
        had_nan = evicting & jnp.isnan(lowest).any(axis=1)
        lost = jnp.any(full & (lowest == jnp.inf), axis=1)
    else:
        had_nan = evicting & jnp.any(free & jnp.isnan(scores), axis=(1, 2))
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
        protected = jnp.sum(slots.protected & slots.filled, axis=2)[:, : lengths.shape[1]]
        freed = (slots.budget - policy.keep(slots) + 0 * slots.now)[:, :1, 0]  # in every head
        keep = jnp.clip(budget - freed, protected, jnp.minimum(budget - 1, lengths))
        keep = jnp.where(evicting[:, None], keep.astype(jnp.int32), lengths)
        tier = slots.filled * (1 + slots.protected)
        rank = jnp.argsort(jnp.lexsort((slots.positions, scores, tier))[..., ::-1])
        goes = rank >= keep[..., None]
        lost = jnp.any(slots.filled & goes & (scores == jnp.inf), axis=(1, 2))
    if (summary := observed.get("summary")) is not None:
        leaving = jnp.broadcast_to(full, hole.shape)[..., None] if in_place else goes & slots.filled
        tokens = _whole_tokens(layer, cache, hole[..., None] if in_place else None, leaving)
        summary = summary.absorbing(policy.summary_weights(rows.memory), tokens, leaving)
        observed = observed | {"summary": summary}
    if policy.rewrites:
        cache, wrote_nan = _rewritten(layer, cache, policy, slots, goes & slots.filled)
        had_nan |= wrote_nan
    if in_place:
        cache = cache.without(hole, full)
    else:
        cache = cache.reordered(jnp.argsort(goes, stable=True), keep)
    if (sinks := observed.get("sink_inputs")) is not None:
        # RoPE sees only distances, so moving the sinks up to the window closes the gap. They are
        # recomputed from their inputs, so rounding errors do not accumulate.
        positions = (rows.now - cache.lengths)[:, None] + jnp.arange(policy.sinks)
        entries = layer.compress(sinks.astype(layer.config.dtype), positions)
        cache = cache.with_first(entries, positions)
    return Evicted(cache, observed, lost, had_nan)


def _whole_tokens(
    layer: SoftmaxAttention, cache: SlotCache, at: Array | None, leaving: Array
) -> Tokens:
    """Returns these slots of each head, or all, as a summary absorbs them."""
    stats = cache.stats["rating"], cache.stats.get("position", cache.positions)
    ratings, positions = (cache.by_head(x) if at is None else cache.take(x, at) for x in stats)
    keys, values = layer.expand(*(cache if at is None else cache.taken(at)).read())
    copies = keys.shape[2] // layer.num_key_heads  # that a wide tensor axis has made
    leaving = repeated(leaving, layer.num_key_heads, 1)[..., None]  # other slots may hold NaN
    keys, values = (jnp.where(leaving, x[:, :, ::copies].swapaxes(1, 2), 0) for x in (keys, values))
    return Tokens(keys, values, ratings[:, :, 0].astype(jnp.float32), positions[:, :, 0])


def _lowest(scores: Array, positions: Array, free: Array) -> tuple[Array, Array]:
    """Returns the score and the slot of each head's lowest free token, in a single reduction.

    A NaN is lowest of all, and of equal scores the oldest token's.
    """

    def lower(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        is_lower = jnp.isnan(a[0]) | (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return tuple(jnp.where(is_lower, x, y) for x, y in zip(a, b, strict=True))

    never = np.float32(np.inf), np.int32(np.iinfo(np.int32).max), np.int32(0)
    slots = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 2)
    keys = [scores.astype(jnp.float32), positions, slots]
    candidates = tuple(jnp.where(free, x, y) for x, y in zip(keys, never, strict=True))
    score, _, slot = jax.lax.reduce(candidates, never, lower, (2,))
    return score, slot


def _rewritten(
    layer: SoftmaxAttention, cache: SlotCache, policy: Policy, slots: Slots, evicted: Array
) -> tuple[SlotCache, Bool[Array, " batch"]]:
    """Applies `Policy.rewrite` to the kept slots of heads that evict. Also finds rows with NaN."""
    new, method = policy.rewrite(slots, evicted), f"{type(policy).__name__}.rewrite"
    if not isinstance(new, Rewrite):
        raise KvlabError(
            f"{method} must return a kvlab.retention.Rewrite, not {type(new).__name__}."
        )
    stays = slots.filled & ~evicted & evicted.any(axis=2, keepdims=True)
    bias = _checked(slots.bias if new.bias is None else new.bias, slots.bias, f"{method}'s bias")
    bias = jnp.where(stays, bias.clip(-_MAX_BIAS, _MAX_BIAS), slots.bias)
    cache = replace(cache, stats=cache.stats | {"bias": bias[:, :, None]})

    def as_read(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(len(x), -1, *x.shape[3:]), 1, 2)

    entries, changed, has_nan = {}, {}, jnp.isnan(bias).any(axis=(1, 2))
    for name, x in _new_entries(layer, new, method).items():
        if name not in slots.entries:
            raise KvlabError(f"In {method}: {unknown('entry', str(name), slots.entries)}")
        x = _checked(x, slots.entries[name], f"{method}'s {name}")
        differs = (x != slots.entries[name]).any(axis=4, keepdims=True)
        entries[name], changed[name] = as_read(x), as_read(differs & stays[:, :, None, :, None])
        has_nan |= (changed[name] & ~jnp.isfinite(entries[name])).any(axis=(1, 2, 3))
    return cache.rewritten(entries, changed), has_nan


def _new_entries(layer: SoftmaxAttention, new: Rewrite, method: str) -> dict[str, Array]:
    """Returns the rewritten entries by name, with any keys and values among them."""
    if new.keys is None and new.values is None:
        return dict(new.entries or {})
    if new.entries is not None or (names := layer.whole_entries) is None:
        raise KvlabError(
            f"{method} can return keys or values only for a variant that caches them whole, such "
            f"as GQA, and not beside entries. For {type(layer).__name__}, change `slots.entries` "
            "and return Rewrite(entries=...)."
        )
    return {name: x for name, x in zip(names, (new.keys, new.values), strict=True) if x is not None}


def _checked(new: Any, old: Array, what: str) -> Array:
    if (shape := getattr(new, "shape", None)) != old.shape:
        raise KvlabError(f"{what} must be an array of shape {old.shape}, as in Slots, not {shape}.")
    return jnp.asarray(new, old.dtype)


def scores_of(policy: Policy, slots: Slots) -> Array:
    """Calls `Policy.score`, and refuses a result of the wrong shape."""
    scores, shape = policy.score(slots), slots.positions.shape
    try:
        return jnp.broadcast_to(scores, shape)
    except (TypeError, ValueError) as error:
        raise KvlabError(
            f"{type(policy).__name__}.score must return an array of [batch, group, slot], here "
            f"{shape}, not {getattr(scores, 'shape', scores)}. A statistic is None unless the "
            "policy lists it in `needs`."
        ) from error


def slots_of(
    layer: SoftmaxAttention,
    cache: SlotCache,
    observed: Observed,
    policy: Policy,
    rows: RowState,
) -> Slots:
    """Returns a layer's cache as the policy sees it."""
    stats = {name: cache.by_head(x)[:, :, 0] for name, x in cache.stats.items()}
    positions, now = cache.token_positions, rows.now[:, None, None]
    prompt_length = rows.prompt_length[:, None, None]
    own = None if rows.budget is None else rows.budget[:, None, None]
    budget, first, window = limits_with(policy, own, prompt_length)
    window = jnp.minimum(window, budget - 1 - first)  # the new token then counts towards it

    def by_group(x: Array) -> Array:
        return x.reshape(*positions.shape[:2], -1, *x.shape[-2:])

    found: dict[str, Any] = dict.fromkeys(("keys", "values", "logits"))
    if policy.rewrites or policy.needs & {"keys", "values", "queries"}:
        entries, stored_positions = cache.read()
    if policy.rewrites:
        # Changes are found by comparison, so XLA must not decode twice with different rounding.
        entries = jax.tree.map(jax.lax.optimization_barrier, entries)
        found["entries"] = {  # without the copies of heads that a wide tensor axis has made
            name: by_group(
                entries[name][:, :, :: entries[name].shape[2] // x.shape[2]].swapaxes(1, 2)
            )
            for name, x in layer.shapes_of(type(layer).compress).items()
            if jnp.issubdtype(x.dtype, jnp.floating)
        }
    if policy.needs & {"keys", "values", "queries"}:
        keys, values = (jnp.moveaxis(x, 1, 2) for x in layer.expand(entries, stored_positions))
        copies = keys.shape[1] // layer.num_key_heads  # that a wide tensor axis has made
        found["keys"] = by_group(keys[:, ::copies])
        found["values"] = by_group(values[:, ::copies]) if "values" in policy.needs else None
        if (queries := observed.get("queries")) is not None:
            queries = queries.reshape(*queries.shape[:2], keys.shape[1], -1, queries.shape[3])
            logits = layer.scale * einsum("bqghk,bgsk->bghqs", queries, keys, keys.dtype)
            found["logits"] = by_group(logits)
            if policy.rewrites:
                found["logits"] += stats["bias"][:, :, None, None]
            if (sinks := layer.learned_sinks) is not None:
                found["sink_logits"] = sinks.reshape(1, positions.shape[1], -1, 1, 1)
    if "query_moments" in policy.needs:
        heads = (*positions.shape[:2], layer.num_key_heads // positions.shape[1], -1)
        both = observed["query_mean"], observed["query_covariance"]
        found["query_moments"] = tuple(x.reshape(*heads, *x.shape[2:]) for x in both)
    return Slots(
        positions=positions,
        tokens=stats.get("token"),
        filled=cache.filled_by_head,
        protected=(positions < first) | (positions >= now - window),
        now=now,
        budget=budget,
        mass=stats.get("mass"),
        rating=stats["rating"].astype(jnp.float32) if "rating" in stats else None,
        bias=stats.get("bias"),
        config=layer.config,
        memory=rows.memory,
        prompt_length=prompt_length,
        **found,
    )
