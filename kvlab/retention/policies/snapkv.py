"""The SnapKV eviction policy (Li et al., arXiv 2404.14469)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from kvlab.kernels_pallas.online_softmax import softmax_with_sinks
from kvlab.retention.base import Scores, Slots, register
from kvlab.retention.policies.periodic import ObservingPolicy


@register("snapkv")
@dataclass(frozen=True, kw_only=True)
class SnapKV(ObservingPolicy):
    """Keeps the latest tokens, and the earlier spans that their queries attend to most.

    The paper selects once, after prefill. This version selects again whenever the budget fills.

    From Li et al., arXiv 2404.14469. The default window is 32, or a quarter of the budget if that
    is less.
    """

    # How many neighbouring tokens a score is averaged over. That can drop digits from the middle of
    # a number.
    pool: int = 5

    needs = frozenset({"queries"})
    scores_compare = True
    usual_window = 32

    def score(self, slots: Slots) -> Scores:
        first, weights = self.observation_window(slots)
        query_positions = slots.now[..., None] + jnp.arange(-self.queries_kept, 0)[:, None]
        visible = slots.filled[:, :, None] & (slots.positions[:, :, None] <= query_positions)
        attention = softmax_with_sinks(slots.logits, slots.sink_logits, visible[:, :, None])
        votes = jnp.sum(weights * attention.mean(axis=2), axis=2)
        return self.pooled(jnp.where(slots.positions < first, votes, 0), jax.lax.add) / self.pool
