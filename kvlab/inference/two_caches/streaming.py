"""`Stream`: takes a pass through the layers whose full cache is on the host."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kvlab.attention import Context, SlotCache
from kvlab.attention.cache import host, pieces
from kvlab.inference.layer_step import Hidden
from kvlab.inference.two_caches import layer_pass
from kvlab.model.cache import Cache
from kvlab.model.split import Layer
from kvlab.parallel.hosts import fetch
from kvlab.parallel.sharding import paced


def staging_bytes(cache: Cache, new_tokens: int, reads_blocks: bool = True) -> int:
    """Returns the bytes that a pass holds on the device: two blocks, and one layer's tail."""
    layers = [x for x in cache.layers if host.is_on_host(x)]
    if not layers:
        return 0
    tail = pieces.tail_slots(layers[0], np.zeros(1), new_tokens, np.arange).size
    slots = 2 * reads_blocks * _block_size(cache) + tail
    return cache.batch * slots * max(x.slot_bytes for x in layers)


class Stream:
    """Copies the cache to the device block by block, always one ahead of the block in use."""

    def __init__(self, cache: Cache, counts: np.ndarray, mesh: Mesh | None, is_empty: bool) -> None:
        """`counts` are each row's new tokens. A row without any need not be read."""
        self._lengths, self._mesh = fetch(cache.next_position), mesh
        layers, size = [x for x in cache.layers if host.is_on_host(x)], _block_size(cache)
        longest = max(pieces.settled(layers[0], self._lengths)[counts > 0], default=0)
        self._starts = [] if is_empty else range(0, max(longest, 1), size)
        self._blocks: Iterator[SlotCache] = (
            host.block(x, start, size, mesh) for x in layers for start in self._starts
        )
        self._next = next(self._blocks, None)

    def through(
        self, layer: Layer, cache: SlotCache, plan: layer_pass.Pass, x: Hidden, is_prompt: bool
    ) -> tuple[Hidden, Hidden, SlotCache]:
        """Returns the layer's output, its normed input, and its cache, which stores a prompt."""
        found: Any = None
        total, rated = list[Any](), []
        for start in self._starts:
            block, before = self._next, found
            assert block is not None
            inputs = block, np.int32(start), found, plan, x
            found, seen = layer.run(layer_pass.over_block, is_prompt, *inputs)
            rated.append((block.stats, seen, np.full(len(x), start)))
            total = [seen._replace(mass=None, log_sum_exp=layer_pass.total_of([seen, *total]))]
            jax.block_until_ready(x if before is None else before)  # frees the block before this
            self._next = next(self._blocks, None)
        cut, starts = self._tail_of(cache, x.shape[1])
        x, inputs, tail, recent = layer.run(layer_pass.over_tail, is_prompt, cut, found, plan, x)
        if tail is not None:
            cache = _with_tail(cache, tail, starts)
        log_sum_exp = layer_pass.total_of([*total, *recent])
        for stats, seen, first in [*rated, *((cut.stats, y, starts) for y in recent)]:
            host.write(cache.stats, paced(layer_pass.rated(stats, seen, log_sum_exp, plan)), first)
        return x, inputs, cache

    def store(self, layer: Layer, cache: SlotCache, inputs: Hidden, context: Context) -> SlotCache:
        """Adds the tokens that were kept of a check."""
        cut, starts = self._tail_of(cache, inputs.shape[1])
        tail = layer.run(layer_pass.store_in_tail, None, cut, inputs, context)
        return _with_tail(cache, tail, starts)

    def _tail_of(self, cache: SlotCache, new_tokens: int) -> tuple[SlotCache, np.ndarray]:
        slots = pieces.tail_slots(cache, self._lengths, new_tokens, np.arange)
        return host.gathered(cache, slots, self._mesh), slots[:, 0, 0]


def _with_tail(cache: SlotCache, tail: SlotCache, starts: np.ndarray) -> SlotCache:
    host.write(host.slot_arrays(cache), host.slot_arrays(tail), starts)
    return replace(cache, lengths=tail.lengths, exact=tail.exact)


def _block_size(cache: Cache) -> int:
    policy: Any = cache.policy
    return min(policy.block, max(cache.capacities))
