"""KeyDiff, eviction by key similarity (Park et al., arXiv 2504.15364)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from kvlab.retention.base import Scores, Slots, register
from kvlab.retention.policies.periodic import PeriodicPolicy


@register("keydiff")
@dataclass(frozen=True, kw_only=True)
class KeyDiff(PeriodicPolicy):
    """Keeps the tokens whose keys have the least cosine similarity to their head's mean key.

    From Park et al., arXiv 2504.15364. By default it has no window.
    """

    needs = frozenset({"keys"})
    scores_compare = True

    def score(self, slots: Slots) -> Scores:
        filled = slots.filled[:, :, None, :, None]
        keys = _unit(jnp.where(filled, slots.keys, 0).astype(jnp.float32))
        anchor = _unit(keys.sum(axis=3, keepdims=True))
        return -jnp.sum(keys * anchor, axis=4).mean(axis=2)


def _unit(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
