"""The tokens that a format such as int4 keeps unquantised: the attention sinks and the latest.

They draw most of the attention, so that their errors would outweigh all others. Each also has its
usual slot in the cache, where policies see and evict it like any other. That slot is hidden from
the decode kernel until the token leaves the window, which is when it is quantised.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.cache import moves
from kvlab.attention.cache.formats import Format, Unquantised

SINKS, WINDOW = 4, 32
PLACES = SINKS + WINDOW
NOWHERE = 1 << 30  # the slot of a place that is empty, or whose token was evicted

Parts = dict[str, Float[Array, "batch group width n"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExactTokens:
    """A small buffer with a place for each sink and a ring of the latest, rotated, in 16 bits."""

    parts: Parts
    slots: Int[Array, "batch group 1 place"]  # where each place's token is in the cache
    # Subtracted before quantising. It is fixed once the first token has been quantised.
    means: Parts
    seen: Int[Array, " batch"]  # tokens appended to each row, evicted ones included

    @classmethod
    def empty(
        cls, formats: Mapping[str, Format], groups: Mapping[str, int], batch: int, evicting: int
    ) -> "ExactTokens":
        """Returns empty places, for entries of `groups` groups, `evicting` of which evict apart."""
        quantised = {name: x for name, x in formats.items() if not isinstance(x, Unquantised)}

        def zeros(name: str, places: int, dtype: str) -> Array:
            return jnp.zeros((batch, groups[name], formats[name].stored_width, places), dtype)

        return cls(
            {name: zeros(name, PLACES, x.exact_dtype) for name, x in quantised.items()},
            jnp.full((batch, evicting, 1, PLACES), NOWHERE, jnp.int32),
            {name: zeros(name, 1, "float32") for name, x in formats.items() if x.is_centred},
            jnp.zeros(batch, jnp.int32),
        )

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
        places = _place_of(self.seen)[:, None] if time == 1 else jnp.arange(PLACES)[None]
        lag = (total[:, None] - 1 - places) % WINDOW
        newest = jnp.where(places < SINKS, places, total[:, None] - 1 - lag)  # at each place
        is_new = (newest >= jnp.maximum(self.seen[:, None], places)) & (newest < total[:, None])
        index = (newest - self.seen[:, None])[:, None]  # among the new tokens
        places = jnp.broadcast_to(places[:, None], index.shape)
        target = jnp.where(is_new[:, None], places, NOWHERE)

        leaving = {name: moves.take(x, places) for name, x in self.parts.items()}
        freed = jnp.where(is_new[:, None], moves.take(self.slots, places)[:, :, 0], NOWHERE)
        source = first_token[:, None, None] + index
        parts = {
            name: moves.put(x, target, moves.take(tokens[name], source))
            for name, x in self.parts.items()
        }
        new_slots = jnp.broadcast_to(first_slot[..., None] + index, freed.shape)[:, :, None]
        slots = moves.put(self.slots, target, new_slots)
        means = self._means_with(tokens, first_token, count)
        return ExactTokens(parts, slots, means, total), leaving, freed

    def overwritten(self, tokens: Parts, changed: Mapping[str, Array]) -> "ExactTokens":
        """Copies new entries for the cache's first slots, or for the `changed` ones among them."""

        def write(name: str, x: Array) -> Array:
            slots = moves.match_groups(x, self.slots)
            new, is_new = moves.take(tokens[name], slots[:, :, 0]), slots < tokens[name].shape[3]
            if name in changed:
                is_new &= moves.take(changed[name], slots[:, :, 0])
            return jnp.where(is_new, new, x)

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

        def extended(name: str, mean: Array) -> Array:
            index = jnp.arange(tokens[name].shape[3]) - first_token[:, None]
            counts = (index >= 0) & (index < count[:, None]) & (self.seen[:, None] + index >= SINKS)
            mean = jnp.where((self.seen > SINKS)[:, None, None, None], mean, 0)
            change = jnp.sum(tokens[name] - mean, 3, where=counts[:, None, None], keepdims=True)
            weight = (self.seen <= PLACES) / jnp.maximum(self.seen + count - SINKS, 1)
            return mean + weight[:, None, None, None] * change

        return {name: extended(name, x) for name, x in self.means.items()}


def _place_of(ordinal: Array) -> Array:
    return jnp.where(ordinal < SINKS, ordinal, SINKS + (ordinal - SINKS) % WINDOW)
