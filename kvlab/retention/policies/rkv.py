"""R-KV, redundancy-aware KV cache compression (Cai et al., arXiv 2505.24133)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from kvlab.kernels_pallas.products import einsum
from kvlab.retention.base import Scores, Slots, check_number, register
from kvlab.retention.policies.periodic import ObservingPolicy

_SIMILAR = 0.5
_ROWS_AT_ONCE = 256


@register("rkv")
@dataclass(frozen=True, kw_only=True)
class RKV(ObservingPolicy):
    """Keeps the latest tokens, and earlier ones with high attention and non-redundant keys.

    From Cai et al., arXiv 2505.24133. The default window is 8, or a quarter of the budget if that
    is less.
    """

    pool: int = 7
    # The score is this times the window's attention, minus the rest times a key's similarity to the
    # others. It is the paper's lambda.
    importance_weight: float = 0.1

    needs = frozenset({"queries", "keys"})
    scores_compare = True
    usual_window = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("importance_weight", self.importance_weight, 0, 1)

    def score(self, slots: Slots) -> Scores:
        first, weights = self.observation_window(slots)
        older = slots.filled & (slots.positions < first)
        attention = jax.nn.softmax(slots.logits.max(axis=2), where=older[:, :, None])
        votes = jnp.sum(weights * attention, axis=2)
        per_head = jnp.vectorize(_redundancy, signature="(s,k),(s)->(s)")
        redundancy = per_head(slots.keys, slots.filled[:, :, None]).mean(axis=2)
        weight = self.importance_weight
        return weight * self.pooled(votes, jax.lax.max) - (1 - weight) * redundancy


def _redundancy(
    keys: Float[Array, "slot key"], filled: Bool[Array, " slot"]
) -> Float[Array, " slot"]:
    """Returns each key's redundancy: a softmax of its mean cosine similarity to the others.

    Each key's similarity to its newest near-duplicate is left out of that duplicate's mean.
    """
    keys, index = jnp.where(filled[:, None], keys, 0).astype(jnp.float32), jnp.arange(len(keys))
    keys /= jnp.linalg.norm(keys, axis=1, keepdims=True) + 1e-8

    def newest_duplicate(row: Array) -> tuple[Array, Array]:
        cosines = einsum("sk,k->s", keys, keys[row], jnp.float32)
        column = jnp.max(jnp.where((cosines > _SIMILAR) & (index != row), index, -1))
        return column, jnp.where(column >= 0, cosines[column], 0)

    columns, cosines = jax.lax.map(newest_duplicate, index, batch_size=_ROWS_AT_ONCE)
    sums = jnp.sum(keys * (keys.sum(axis=0) - keys), axis=1).at[columns].add(-cosines)
    return jax.nn.softmax(sums / filled.sum(), where=filled)
