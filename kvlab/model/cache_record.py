"""What the host knows about a cache, so that a step need not read anything back from the device."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.errors import KvlabError
from kvlab.model.weights import named_arrays
from kvlab.parallel.hosts import fetch
from kvlab.retention import Policy

OTHER_MODEL = (
    "This cache was filled by another model, or in another dtype. Use that model, or read the "
    "text again with this one."
)
_SAMPLED_WEIGHTS = 64  # of each array


@dataclass(frozen=True)
class Origin:
    """Identifies the model that filled a cache, by its settings and a sample of its weights."""

    model: Any  # a weak reference, which spares the comparison when it is the very same object
    settings: Any
    checksum: jax.Array

    @classmethod
    def of(cls, model: Any) -> "Origin":
        layers = [(type(block.attention), block.attention.config) for block in model.blocks]
        # Experts may be on the host or the device, and it is the same model either way.
        weights = [x for name, x in named_arrays(model).items() if ".experts." not in name]
        return cls(weakref.ref(model), layers, _checksum(weights))

    def confirmed(self, model: Any) -> "Origin":
        if self.model() is model:
            return self
        self.check_same(other := Origin.of(model))
        return other

    def check_same(self, other: "Origin") -> None:
        if other is self:
            return
        if other.settings != self.settings or fetch(other.checksum) != fetch(self.checksum):
            raise KvlabError(OTHER_MODEL)


@dataclass(frozen=True)
class CacheRecord:
    """It is no part of the cache's pytree, so a cache that passes through `jax.jit` loses it."""

    fed: np.ndarray  # tokens that each row has read, evicted ones included
    prompt_lengths: np.ndarray
    capacities: tuple[int, ...]  # as the caller asked for them, by layer
    origin: Origin | None = None
    tokens: tuple[np.ndarray, ...] | None = None  # all that each row has read, if the host saw it
    asked_policy: Policy | None = None  # before a document fixed its share to a number

    def take(self, rows: Sequence[int] | np.ndarray) -> "CacheRecord":
        rows = list(rows)
        tokens = self.tokens and tuple(self.tokens[row] for row in rows)
        return replace(
            self, fed=self.fed[rows], prompt_lengths=self.prompt_lengths[rows], tokens=tokens
        )

    def joined(self, other: "CacheRecord") -> "CacheRecord":
        """Returns the record of this cache's rows followed by the other's."""
        return replace(
            self,
            fed=np.r_[self.fed, other.fed],
            prompt_lengths=np.r_[self.prompt_lengths, other.prompt_lengths],
            capacities=tuple(map(max, self.capacities, other.capacities)),
            tokens=self.tokens and other.tokens and self.tokens + other.tokens,
        )

    def held(self, policy: Policy | None) -> np.ndarray:
        """Returns an upper bound on each row's filled slots."""
        return np.minimum(self.fed, policy.limits(self.prompt_lengths)[0]) if policy else self.fed


@jax.jit
def _checksum(weights: list[jax.Array]) -> jax.Array:
    def sample(x: jax.Array) -> jax.Array:
        first_row = x[(0,) * (x.ndim - 1)] if x.ndim else x[None]
        return first_row[:_SAMPLED_WEIGHTS].astype(jnp.float32)

    bits = jax.lax.bitcast_convert_type(jnp.concatenate([*map(sample, weights)]), jnp.uint32)
    return jnp.sum((bits ^ (bits >> 16)) * (2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1))
