"""`RingCache`: the KV cache of a layer with a sliding window, which never outgrows that window."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from kvlab.attention.base import Context
from kvlab.attention.cache import moves
from kvlab.attention.cache.exact import NOWHERE, ExactTokens, Parts
from kvlab.attention.cache.slots import Entries, PerHead, SlotCache, Tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RingCache(SlotCache):
    """Holds a row's nth token in slot n mod `window`, so that each overwrites the oldest.

    The filled slots are then exactly those that the latest token sees, and a decode step, which
    does not depend on their order, needs no mask. Short rows may have fewer slots than the window.
    """

    seen: Int[Array, " batch"]  # tokens appended to each row, overwritten ones included
    window: int = field(metadata={"static": True})

    @classmethod
    def like(cls, empty: SlotCache, window: int) -> "RingCache":
        seen = jnp.zeros_like(empty.lengths)
        return cls(**vars(empty), seen=seen, window=window).resized(empty.capacity)

    def resized(self, capacity: int) -> Self:
        return SlotCache.resized(self, min(capacity, self.window))

    def append(self, entries: Entries, context: Context) -> Self:
        cache = SlotCache.append(replace(self, lengths=self.seen), entries, context)
        return replace(cache, seen=cache.lengths, lengths=jnp.minimum(cache.lengths, self.window))

    def history(self) -> tuple[Tokens, Bool[Array, "batch 1 slot"]]:
        """Returns the tokens in order with the latest last, as a windowed prefill needs them."""
        ordinals = self.seen[:, None] - self.capacity + jnp.arange(self.capacity)
        in_order = jax.vmap(lambda row, slots: row[slots])
        slots = jnp.maximum(ordinals, 0) % self.window
        return jax.tree.map(lambda x: in_order(x, slots), self.read()), (ordinals >= 0)[:, None]

    def _append(
        self, x: Array, tokens: Array, start: PerHead, first_token: Array, count: Array
    ) -> Array:
        if tokens.shape[3] == 1:
            slot = jnp.where(count[:, None], start % self.window, NOWHERE)
            return self._write(x, tokens, slot, first_token)
        last = count[:, None] - 1
        index = last - (start + last - jnp.arange(self.capacity)) % self.window  # of a new token
        source = (first_token[:, None] + index)[:, None, None]
        new = jnp.take_along_axis(tokens, source, axis=3, mode="clip")
        return jnp.where(index[:, None, None] >= 0, new, x)

    def _append_exact(
        self, exact: ExactTokens, tokens: Parts, first_token: Array, count: Array, start: PerHead
    ) -> tuple[ExactTokens, Parts, moves.Places]:
        """Also drops each exact token, sinks included, whose slot the ring overwrites."""
        size, before, added = self.window, start[..., None, None], count[:, None, None, None]
        survives = (exact.slots - before) % size >= added
        exact = replace(exact, slots=jnp.where(survives, exact.slots, NOWHERE))
        # New tokens get their ordinal plus `size`, which tells them from those that have a slot.
        exact, leaving, freed = exact.append(tokens, first_token, count, start + size)
        is_held = (exact.slots < size) | (exact.slots >= before + added)
        slots = jnp.where(is_held & (exact.slots != NOWHERE), exact.slots % size, NOWHERE)
        return replace(exact, slots=slots), leaving, freed
