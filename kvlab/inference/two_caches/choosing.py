"""Chooses the small cache from the full one, by the ratings from the last pass."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from kvlab.attention import Context, SlotCache
from kvlab.attention.cache import host, pieces
from kvlab.attention.cache.moves import Places
from kvlab.inference.prompts import bucket
from kvlab.inference.requests import CacheUsage
from kvlab.inference.two_caches.streaming import staging_bytes
from kvlab.kernels_pallas.blocks import slot_multiple
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.cache import Cache, constrained
from kvlab.model.split import FlatModule, SplitModel
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import follows_mesh, on_shards, paced
from kvlab.retention import Slots
from kvlab.retention.budgets import is_share
from kvlab.retention.eviction import scores_of
from kvlab.retention.state import empty_small_layer
from kvlab.retention.two_caches import Division, TwoCachePolicy


def small_cache(model: SplitModel, cache: Cache, division: Division) -> Cache:
    """Returns a plain cache of each head's best slots, with room for a round's drafts.

    Layers with a sliding window or a state of a fixed size are copied whole.
    """
    policy: Any = cache.policy
    spec, mesh, layers = cache.spec, mesh_of(model.model), []
    size, common = small_capacity(cache, division), 0.0
    whole = [x for x, kind in zip(cache.layers, spec.layers, strict=True) if kind.stays_whole]
    for state in whole if policy.weight_of_all_heads else ():
        common = paced(_with_peaks(common, _rating_of(state, mesh), 1 / len(whole)))
    for layer, kind, state in zip(model.layers, spec.layers, cache.layers, strict=True):
        if not kind.stays_whole:
            layers.append(paced(_copied(state)))
            continue
        on_host, rating = host.is_on_host(state), (_rating_of(state, mesh), common)
        order, lengths = paced(_best_slots(policy, size, rating, state.lengths, division))
        state = replace(state, stats={})
        state = host.gathered(state, fetch(order), mesh) if on_host else state
        layers.append(layer.run(_small_layer, (spec.cache_dtype, on_host), state, order, lengths))
    assert spec.small is not None
    return Cache(tuple(layers), _copied(cache.next_position), spec.small)


def small_capacity(cache: Cache, division: Division) -> int:
    """Returns the slots to allocate. A budget that depends on the prompt is rounded up."""
    assert cache.policy is not None
    budget = int(division.budget.max())
    varies = is_share(cache.policy.budget) or cache.policy.beyond_prompt
    size = round_up(bucket(budget) if varies else budget, slot_multiple())
    whole = (x for x, y in zip(cache.capacities, cache.spec.layers, strict=True) if y.stays_whole)
    return min(size, next(whole))


def usage_of(cache: Cache, division: Division, row: int, tokens: int) -> CacheUsage:
    """Returns what a row of this many tokens needs in both caches, and what the batch holds."""
    spec, policy, budget = cache.spec, cache.policy, int(division.budget[row])
    assert spec.small is not None
    assert isinstance(policy, TwoCachePolicy)
    is_whole = np.array([[x.stays_whole] for x in spec.layers])
    on_host = spec.whole_bytes(tokens) if cache.host_bytes else 0
    capacities = np.where(is_whole, small_capacity(cache, division), np.c_[[*cache.capacities]])
    allocated = cache.device_bytes + cache.batch * spec.small.row_bytes(capacities)
    return CacheUsage(
        tokens=min(tokens, budget) if cache.host_bytes else tokens,
        cache_bytes=spec.both_bytes(tokens, budget) - on_host,
        peak_cache_bytes=allocated + staging_bytes(cache, policy.most_drafts + 1),
        host_cache_bytes=on_host,
    )


_copied = jax.jit(functools.partial(jax.tree.map, jnp.copy))


def _rating_of(layer: SlotCache, mesh: Any) -> Array:
    rating: Any = layer.stats["rating"]
    return host.to_device(rating.copy(), mesh) if host.is_on_host(layer) else rating


@jax.jit
@follows_mesh
def _with_peaks(so_far: Any, rating: Array, weight: float) -> Array:
    """Adds a layer to the mean square of all heads' ratings."""
    squares = rating[:, :, 0].astype(jnp.float32) ** 2
    return so_far + weight * squares.mean(axis=1, keepdims=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
@follows_mesh
def _best_slots(
    policy: TwoCachePolicy, size: int, ratings: Any, lengths: Array, division: Division
) -> tuple[Places, Int[Array, " batch"]]:
    """Returns each group's chosen slots in the order of their tokens, and each row's count."""
    (rating, common), capacity = ratings, ratings[0].shape[3]
    rating = rating[:, :, 0].astype(jnp.float32)
    now, budget, first, window, drafts = (x[:, None, None] for x in (lengths, *division))
    positions = jnp.broadcast_to(jnp.arange(capacity), rating.shape)
    filled, protected = positions < now, (positions < first) | (positions >= now - window)
    unused: Any = None
    slots = Slots(
        positions, unused, filled, protected, now, budget, None, rating, None, None, memory=common
    )
    scores = jnp.where(filled, jnp.where(protected, jnp.inf, scores_of(policy, slots)), -jnp.inf)
    count = jnp.minimum(now, budget - drafts).clip(0, size)

    def best(scores: Array, count: Array) -> Array:  # of equal scores, top_k takes the first
        latest_first = jax.lax.top_k(scores[..., ::-1], size)[1]
        return jnp.sort(jnp.where(jnp.arange(size) < count, capacity - 1 - latest_first, capacity))

    order = on_shards(best, (scores, count), ("batch heads", "batch"), "batch heads")
    return order[:, :: order.shape[1] // rating.shape[1]], count[:, 0, 0]


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _small_layer(
    part: FlatModule, static: tuple[str | None, bool], full: SlotCache, order: Places, count: Array
) -> SlotCache:
    cache_dtype, is_gathered = static
    chosen = full if is_gathered else pieces.gathered(full, order)
    exact = full.exact and full.exact.reordered(order, count[:, None])
    chosen = replace(chosen, lengths=count, exact=exact)
    empty = empty_small_layer(part.module.attention, len(count), order.shape[2], cache_dtype)
    if empty.formats == chosen.formats:  # then nothing is quantised a second time
        return constrained(jax.tree.map(jnp.copy, chosen))
    entries, positions = chosen.read()
    return constrained(empty.append(entries, Context(positions, chosen.filled.astype(jnp.int32))))
