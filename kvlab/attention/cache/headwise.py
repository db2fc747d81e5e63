"""KV caches in which each KV head holds its own number of tokens.

Between steps, the heads of all layers lie end to end in one pool of slots, so that none is padded
to another's size. A layer finds its heads by offsets that are data, so all layers share one
compiled program. To read a prompt, a layer's heads are copied out and padded to one length.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from kvlab.attention.cache import moves
from kvlab.attention.cache.exact import NOWHERE
from kvlab.attention.cache.slots import PerHead, SlotCache
from kvlab.kernels_pallas.padding import pad_to
from kvlab.parallel.sharding import on_shards


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadwiseCache(SlotCache):
    """A `SlotCache` whose `lengths` and `positions` have a group axis."""

    @classmethod
    def like(cls, empty: SlotCache, groups: int) -> "HeadwiseCache":
        """Returns an empty cache of this layout, with the other's formats and statistics."""

        def by_group(x: Array) -> Array:  # a mesh repeats KV heads only in order to split them
            return moves.repeated(x[:, :groups], groups, 1) if x.ndim == 4 else x

        # Each head's slots have positions of their own here, so a second copy is not needed.
        stats = {name: x for name, x in empty.stats.items() if name != "position"}
        parts, positions, stats = jax.tree.map(by_group, (empty.parts, empty.positions, stats))
        exact = jax.tree.map(lambda x: x[:, :groups] if x.ndim == 4 else x, empty.exact)
        lengths = jnp.zeros((len(positions), groups), jnp.int32)
        return cls(parts, positions, lengths, stats, exact, empty.formats)

    @property
    def head_capacities(self) -> tuple[int, ...]:
        return (self.positions.shape[3],) * self.lengths.shape[1]

    def _write(self, x: Array, tokens: Array, start: PerHead, first_token: Array) -> Array:
        tokens = moves.repeated(tokens, start.shape[1], 1)
        if tokens.shape[3] == 1:
            return self.put(x, tokens, start[..., None])
        return moves.write_by_group(x, tokens, start, first_token)


class Placement(NamedTuple):
    """Where one layer's KV heads lie in the pool. Each field has a number for each head."""

    offsets: Any  # within the head's shard
    capacities: Any
    order: Any  # the heads, listed shard by shard


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PooledCache(HeadwiseCache):
    """One layer's view of the pool, whose arrays are [batch, shard, width, slot].

    The mesh's tensor axis splits the shards. On a CPU the pool holds bfloat16 as its bits, since
    XLA would convert a whole array to float32 in order to write one slot.
    """

    placement: Placement | None = field(metadata={"static": True})
    traced_placement: Int[Array, "3 group"] | None = None  # replaces it in a layer's program
    longest: int = field(metadata={"static": True})  # capacity of any head in the pool
    block: int = field(metadata={"static": True})  # every offset is a multiple of it

    @property
    def place(self) -> Placement:
        rows = jnp.array(self.placement) if self.traced_placement is None else self.traced_placement
        return Placement(*rows)

    @property
    def shards(self) -> int:
        return self.positions.shape[1]

    @property
    def head_capacities(self) -> tuple[int, ...]:
        groups = self.lengths.shape[1]
        return self.placement.capacities if self.placement else (self.longest,) * groups

    @property
    def has_overflowed(self) -> Bool[Array, " batch"]:
        return jnp.any(self.lengths > self.place.capacities, axis=1)

    def for_any_layer(self) -> Self:
        """Returns the cache with its placement as data, so that its type is every layer's."""
        return replace(self, placement=None, traced_placement=np.array(self.placement, np.int32))  # type: ignore[arg-type]

    def sharing(self, other: "PooledCache") -> Self:
        """Returns this layer's view of the pool as the other has it."""
        return replace(self, parts=other.parts, positions=other.positions, stats=other.stats)

    def in_shard_order(self, x: Array, axis: int = 1, inverse: bool = False) -> Array:
        """Permutes an axis of query or KV heads from the model's order to the pool's, or back."""
        if self.shards == 1:
            return x
        order = jnp.argsort(self.place.order) if inverse else self.place.order
        grouped = x.reshape(*x.shape[:axis], len(order), -1, *x.shape[axis + 1 :])
        return jnp.take(grouped, order, axis, mode="clip").reshape(x.shape)

    def opened(self, capacity: int) -> HeadwiseCache:
        def padded(x: Array) -> Array:
            return pad_to(self._heads_of(x, min(capacity, self.capacity)), 3, capacity)

        parts, positions, stats = jax.tree.map(padded, (self.parts, self.positions, self.stats))
        fields = (self.lengths, stats, self.exact, self.formats, self.vacancy)
        return HeadwiseCache(parts, positions, *fields)

    def holding(self, opened: Any) -> Self:
        parts, positions, stats = jax.tree.map(
            self.overwritten,
            (self.parts, self.positions, self.stats),
            (opened.parts, opened.positions, opened.stats),
        )
        counts: dict[str, Any] = {x: getattr(opened, x) for x in ("lengths", "exact", "vacancy")}
        return replace(self, parts=parts, positions=positions, stats=stats, **counts)

    def dequantized(self) -> SlotCache:
        return self.opened(self.capacity).dequantized() if self.formats else self

    def by_head(self, x: Array) -> Array:
        return self._heads_of(x, self.capacity)

    def overwritten(self, x: Array, by_head: Array) -> Array:
        def write(x: Array, offsets: Array, capacities: Array, heads: Array) -> Array:
            for head, shard in enumerate(_shards_of(x, offsets)):
                new, corner = heads[:, head, None], (0, shard, 0, offsets[head])
                is_own = jnp.arange(new.shape[3]) < capacities[head]
                # The barrier keeps XLA from copying the pool in order to fuse the read.
                new = lax.optimization_barrier(
                    jnp.where(is_own, new, lax.dynamic_slice(x, corner, new.shape))
                )
                x = lax.dynamic_update_slice(x, new, corner)
            return x

        places = (self.in_shard_order(y, 0) for y in self.place[:2])
        heads = self.in_shard_order(_as_stored(by_head[..., : self.capacity], x))
        axes = ("batch heads", "heads", "heads", "batch heads")
        return self._on_shards(write, (x, *places, heads), axes)

    def take(self, x: Array, at: moves.Places) -> Array:
        found = moves.take(x, self._addresses(at))
        found = found.reshape(*x.shape[:3], -1, at.shape[2]).swapaxes(2, 3)
        found = found.reshape(len(x), -1, x.shape[2], at.shape[2])
        return self._as_read(self.in_shard_order(found, inverse=True))

    def put(self, x: Array, values: Array, at: moves.Places) -> Array:
        values = self.in_shard_order(moves.repeated(values, self.lengths.shape[1], 1))
        values = values.reshape(*x.shape[:2], -1, *values.shape[2:]).swapaxes(2, 3)
        return moves.put(x, self._addresses(at), _as_stored(values, x).reshape(*x.shape[:3], -1))

    def _addresses(self, at: moves.Places) -> Int[Array, "batch shard n"]:
        offsets, capacities, _ = (x[:, None] for x in self.place)
        addresses = jnp.where(at < capacities, offsets + at, NOWHERE)
        return self.in_shard_order(addresses).reshape(len(at), self.shards, -1)

    def _heads_of(self, x: Array, length: int) -> Array:
        """Returns `length` slots from each head's offset, which may run on into other heads."""

        def read(x: Array, offsets: Array) -> Array:
            size = (len(x), 1, x.shape[2], length)
            corners = ((0, shard, 0, offsets[n]) for n, shard in enumerate(_shards_of(x, offsets)))
            return jnp.concatenate([lax.dynamic_slice(x, y, size) for y in corners], axis=1)

        offsets = self.in_shard_order(self.place.offsets, 0)
        heads = self._on_shards(read, (x, offsets), ("batch heads", "heads"))
        return self._as_read(self.in_shard_order(heads, inverse=True))

    def _on_shards(self, function: Any, inputs: tuple[Array, ...], axes: tuple[str, ...]) -> Array:
        if self.shards == 1:  # every device then holds all heads
            return function(*inputs)
        return on_shards(function, inputs, axes, "batch heads")

    def _as_read(self, x: Array) -> Array:
        return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 and self.kernels_read_parts else x


def _as_stored(values: Array, pool: Array) -> Array:
    return values.view(pool.dtype) if values.dtype != pool.dtype else values


def _shards_of(pool: Array, offsets: Array) -> list[int]:
    return np.repeat(range(pool.shape[1]), len(offsets) // pool.shape[1]).tolist()
