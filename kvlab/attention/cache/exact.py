"""The tokens that a format such as int4 keeps (nearly) exact: the attention sinks and the latest.

They draw most of the attention, so that their errors would outweigh all others. Each also has its
usual slot in the cache, where policies see and evict it like any other. That slot is hidden from
the decode kernel until the token leaves the window, which is when it is quantised.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.cache import moves
from kvlab.attention.cache.formats import Format, Unquantised
from kvlab.kernels_pallas.decode.quantized import Quantized, dequantized

NOWHERE = 1 << 30  # the slot of a place that is empty, or whose token was evicted

Parts = dict[str, Float[Array, "batch group width n"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExactTokens:
    """A small buffer with a place for each sink and a ring of the latest, rotated."""

    parts: dict[str, Any]  # each in 16 bits, or `Quantized` to 8
    slots: Int[Array, "batch group 1 place"]  # where each place's token is in the cache
    # Subtracted before quantising. It is fixed once the first token has been quantised.
    means: Parts
    seen: Int[Array, " batch"]  # tokens appended to each row, evicted ones included
    sinks: int = field(default=4, metadata={"static": True})

    @classmethod
    def empty(
        cls, formats: Mapping[str, Format], groups: Mapping[str, int], batch: int, evicting: int
    ) -> "ExactTokens":
        """Returns empty places, for entries of `groups` groups, `evicting` of which evict apart."""
        quantised = {name: x for name, x in formats.items() if not isinstance(x, Unquantised)}
        sinks, window, bits = next(iter(quantised.values())).exact_places

        def zeros(name: str, places: int, dtype: str) -> Array:
            return jnp.zeros((batch, groups[name], formats[name].stored_width, places), dtype)

        parts = {name: zeros(name, sinks + window, x.exact_dtype) for name, x in quantised.items()}
        mean_dtype = "bfloat16" if bits == 8 else "float32"
        return cls(
            {name: Quantized.of(x, 8) if bits == 8 else x for name, x in parts.items()},
            jnp.full((batch, evicting, 1, sinks + window), NOWHERE, jnp.int32),
            {name: zeros(name, 1, mean_dtype) for name, x in formats.items() if x.is_centred},
            jnp.zeros(batch, jnp.int32),
            sinks,
        )

    @property
    def places(self) -> int:
        return self.slots.shape[3]

    @property
    def window(self) -> int:
        return self.places - self.sinks

    def emptied(self, rows: Bool[Array, " batch"]) -> "ExactTokens":
        slots = jnp.where(rows[:, None, None, None], NOWHERE, self.slots)
        return replace(self, slots=slots, seen=jnp.where(rows, 0, self.seen))

    def append(
        self,
        tokens: Parts,
        first_token: Int[Array, " batch"],
        count: Int[Array, " batch"],
        first_slot: Int[Array, "batch group"],
    ) -> tuple["ExactTokens", Parts, moves.Places]:
        """Adds `count` tokens to each row. Also returns those that leave, and their slots."""
        time, total = next(iter(tokens.values())).shape[3], self.seen + count
        # A decode step touches one place. A longer piece may touch all of them.
        places = self._next_place()[:, None] if time == 1 else jnp.arange(self.places)[None]
        lag = (total[:, None] - 1 - places) % self.window
        newest = jnp.where(places < self.sinks, places, total[:, None] - 1 - lag)  # at each place
        is_new = (newest >= jnp.maximum(self.seen[:, None], places)) & (newest < total[:, None])
        index = (newest - self.seen[:, None])[:, None]  # among the new tokens
        places = jnp.broadcast_to(places[:, None], index.shape)
        target = jnp.where(is_new[:, None], places, NOWHERE)

        taken = jax.tree.map(lambda x: moves.take(x, places), self.parts)
        leaving = {name: dequantized(x) for name, x in taken.items()}
        freed = jnp.where(is_new[:, None], moves.take(self.slots, places)[:, :, 0], NOWHERE)
        source = first_token[:, None, None] + index
        new = {name: _like(x, moves.take(tokens[name], source)) for name, x in self.parts.items()}
        parts = jax.tree.map(lambda x, y: moves.put(x, target, y), self.parts, new)
        new_slots = jnp.broadcast_to(first_slot[..., None] + index, freed.shape)[:, :, None]
        slots = moves.put(self.slots, target, new_slots)
        means = self._means_with(tokens, first_token, count)
        return ExactTokens(parts, slots, means, total, self.sinks), leaving, freed

    def overwritten(self, tokens: Parts, changed: Mapping[str, Array]) -> "ExactTokens":
        """Copies new entries for the cache's first slots, or for the `changed` ones among them."""

        def write(name: str, x: Any) -> Any:
            slots = moves.match_groups(x, self.slots)
            new, is_new = moves.take(tokens[name], slots[:, :, 0]), slots < tokens[name].shape[3]
            if name in changed:
                is_new &= moves.take(changed[name], slots[:, :, 0])
            return jax.tree.map(functools.partial(jnp.where, is_new), _like(x, new), x)

        written = {name: write(name, x) for name, x in self.parts.items() if name in tokens}
        return replace(self, parts=self.parts | written)

    def reordered(self, order: moves.Places, lengths: Int[Array, "batch group"]) -> "ExactTokens":
        """Updates `slots` after the cache has kept the first `lengths` that `order` lists."""
        kept = jnp.where(jnp.arange(order.shape[2]) < lengths[..., None], order, -1)
        matches = kept[..., None] == self.slots
        slots = jnp.where(matches.any(axis=2), matches.argmax(axis=2), NOWHERE)
        return replace(self, slots=slots[:, :, None])

    def without(self, slot: Int[Array, "batch group"]) -> "ExactTokens":
        """Forgets the token in a slot that the cache has evicted."""
        return replace(
            self, slots=jnp.where(self.slots == slot[..., None, None], NOWHERE, self.slots)
        )

    def _means_with(self, tokens: Parts, first_token: Array, count: Array) -> Parts:
        """Extends the running means over all but the sinks, whose keys are unlike the rest."""

        def extended(name: str, stored: Array) -> Array:
            index, sinks = jnp.arange(tokens[name].shape[3]) - first_token[:, None], self.sinks
            counts = (index >= 0) & (index < count[:, None]) & (self.seen[:, None] + index >= sinks)
            mean = jnp.where((self.seen > sinks)[:, None, None, None], stored, 0).astype("float32")
            change = jnp.sum(tokens[name] - mean, 3, where=counts[:, None, None], keepdims=True)
            weight = (self.seen <= self.places) / jnp.maximum(self.seen + count - sinks, 1)
            mean += weight[:, None, None, None] * change
            # Codes must be found with the rounded mean. XLA would remove a cast to bf16 and back.
            kept = jnp.finfo(stored.dtype)
            return jax.lax.reduce_precision(mean, kept.nexp, kept.nmant).astype(stored.dtype)

        return {name: extended(name, x) for name, x in self.means.items()}

    def _next_place(self) -> Array:
        in_ring = self.sinks + (self.seen - self.sinks) % self.window
        return jnp.where(self.seen < self.sinks, self.seen, in_ring)


def _like(stored: Any, x: Array) -> Any:
    return Quantized.of(x, stored.bits) if isinstance(stored, Quantized) else x
