"""SnapKV (Li et al., arXiv 2404.14469)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from kvlab.retention.base import Scores, Slots, register
from kvlab.retention.policies.observing import ObservingPolicy


@register("snapkv")
@dataclass(frozen=True, kw_only=True)
class SnapKV(ObservingPolicy):
    """Keeps the latest tokens, and the stretches before them that their queries attend to most.

    The paper chooses once, after the prompt. This chooses again whenever the budget fills.
    """

    pool: int = 5

    needs = frozenset({"queries"})
    usual_window = 32

    def score(self, slots: Slots) -> Scores:
        first = slots.now - self.queries_kept
        asking = first[..., None] + jnp.arange(self.queries_kept)[:, None]
        visible = slots.filled[:, :, None] & (slots.positions[:, :, None] <= asking)
        votes = jax.nn.softmax(slots.logits, where=visible[:, :, None]).mean(axis=(2, 3))
        return self.pooled(jnp.where(slots.positions < first, votes, 0), jax.lax.add) / self.pool
