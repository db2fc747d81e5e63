"""Lays out the pool of slots that layers with budgets by head share, and changes its size."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.attention.cache.headwise import HeadwiseCache, Placement, PooledCache
from kvlab.kernels_pallas.padding import round_up
from kvlab.kernels_pallas.target import target_platform
from kvlab.parallel.mesh import current_mesh
from kvlab.parallel.sharding import constrain, follows_mesh, splitting_axes

MAX_BLOCK = 128  # slots, which is a TPU's tile


class PoolLayout(NamedTuple):
    placements: tuple[Placement, ...]  # by layer
    slots: int  # in each shard
    longest: int
    block: int


def balanced_orders(shares: Sequence[Sequence[int]], shards: int) -> list[tuple[int, ...]]:
    """Deals each layer's heads out evenly among shards, the largest to the emptiest shard.

    One head's share may be several times another's, so the shards balance only across layers.
    """
    loads, orders = np.zeros(shards), []
    for layer in shares:
        dealt: list[list[int]] = [[] for _ in range(shards)]
        for head in np.argsort(np.negative(layer), stable=True).tolist():
            is_full = [len(x) * shards == len(layer) for x in dealt]
            shard = int(np.argmin(np.where(is_full, np.inf, loads)))
            dealt[shard].append(head)
            loads[shard] += layer[head]
        orders.append(tuple(head for heads in dealt for head in sorted(heads)))
    return orders


def lay_out(
    capacities: Sequence[tuple[int, ...]], orders: Sequence[tuple[int, ...]], shards: int
) -> PoolLayout:
    """Gives each head of each layer whole blocks of slots, in the shard that `orders` names."""
    sizes = np.concatenate(capacities)
    # A block of up to an eighth of the mean capacity pads the pool by about a sixteenth at most.
    block = min(1 << int(math.log2(max(sizes.mean() / 8, 1))), MAX_BLOCK)
    owners = np.concatenate([np.argsort(x) // (len(x) // shards) for x in orders])
    offsets, ends = np.zeros(len(sizes), int), np.zeros(shards, int)
    for head in np.argsort(
        sizes, stable=True
    ):  # reads take `longest` slots, so the largest go last
        offsets[head] = ends[owners[head]]
        ends[owners[head]] += round_up(int(sizes[head]), block)
    by_layer = np.split(offsets, np.cumsum([*map(len, capacities)])[:-1])
    each = zip((tuple(x.tolist()) for x in by_layer), capacities, orders, strict=True)
    longest = round_up(max(int(sizes.max()), 1), block)
    return PoolLayout(
        tuple(Placement(*x) for x in each), int(offsets.max()) + longest, longest, block
    )


def resize_pool(
    layers: Sequence[HeadwiseCache],
    capacities: Sequence[tuple[int, ...]],
    shares: Sequence[Sequence[int]],
) -> Sequence[HeadwiseCache]:
    """Returns the layers in a new pool with these capacities. Any without a pool must be empty."""
    last = layers[-1]
    slots = last.parts, last.positions, last.stats
    if not isinstance(last, PooledCache):
        shards = _tensor_shards(last.positions)
        layout = lay_out(capacities, balanced_orders(shares, shards), shards)
        as_bits = last.kernels_read_parts and target_platform() == "cpu"
        slots = _zeros(slots, shards, layout.slots, as_bits)
    elif [x.head_capacities for x in layers] == [*capacities]:
        return layers
    else:
        old = [vars(x)["placement"] for x in layers]
        layout = lay_out(capacities, [x.order for x in old], last.shards)
        slots = _gathered(slots, _sources(old, layout, last.shards))
    parts, positions, stats = slots
    static: dict[str, Any] = {"longest": layout.longest, "block": layout.block}
    return [
        PooledCache(parts, positions, x.lengths, stats, x.exact, x.formats, placement=y, **static)
        for x, y in zip(layers, layout.placements, strict=True)
    ]


def _sources(old: Sequence[Placement], new: PoolLayout, shards: int) -> np.ndarray:
    """Returns, for each [shard, slot] of the new layout, the slot that held its token."""
    sources = np.zeros((shards, new.slots), np.int32)
    for before, after in zip(old, new.placements, strict=True):
        for place, head in enumerate(after.order):
            kept = np.arange(min(before.capacities[head], after.capacities[head]))
            shard = place * shards // len(after.order)
            sources[shard, after.offsets[head] + kept] = before.offsets[head] + kept
    return sources


@follows_mesh
def _tensor_shards(by_group: jax.Array) -> int:
    axes = splitting_axes("heads", by_group.shape[1])
    return math.prod(current_mesh().shape[axis] for axis in axes)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), keep_unused=True)
@follows_mesh
def _zeros(like: Any, shards: int, slots: int, as_bits: bool) -> Any:
    def zeros(x: jax.Array) -> jax.Array:
        dtype = jnp.uint16 if as_bits and x.dtype == jnp.bfloat16 else x.dtype
        return constrain(jnp.zeros((len(x), shards, x.shape[2], slots), dtype), "batch heads")

    return jax.tree.map(zeros, like)


@jax.jit
@follows_mesh
def _gathered(slots: Any, sources: jax.Array) -> Any:
    def gather(x: jax.Array) -> jax.Array:
        found = jnp.take_along_axis(x, sources[None, :, None], axis=3, mode="clip")
        return constrain(found, "batch heads")

    return jax.tree.map(gather, slots)
