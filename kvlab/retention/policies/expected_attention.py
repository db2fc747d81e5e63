"""Expected Attention (Devoto et al., arXiv 2510.00636)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from kvlab.configs.fields import check_count
from kvlab.configs.limits import LIMITS
from kvlab.kernels_pallas.products import einsum
from kvlab.retention.base import Scores, Slots, register
from kvlab.retention.definition import check_number
from kvlab.retention.layers import evicting_layers
from kvlab.retention.policies.periodic import PeriodicPolicy
from kvlab.retention.policies.rotation import QueryRotation

_MAX_EPSILON = 10**6  # attention is at most 1, so in float32 little of it is left beside this


@register("expected-attention")
@dataclass(frozen=True, kw_only=True)
class ExpectedAttention(PeriodicPolicy):
    """Keeps the tokens with the most expected attention from future queries, times value norm.

    Future queries are modelled as Gaussian, with the mean and covariance of those so far, under
    RoPE's mean rotation over the next `horizon` positions. For a key k, that gives
    E[exp(q . k)] = exp(mean . k + k . covariance k / 2).
    """

    sinks: int = 4
    horizon: int = 512
    epsilon: float = 0.0  # added to the attention, so that more weight goes to the value's norm

    needs = frozenset({"query_moments", "keys", "values"})
    scores_compare = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("horizon", self.horizon)
        check_number("horizon", self.horizon, 1, LIMITS["context"])
        check_number("epsilon", self.epsilon, 0, _MAX_EPSILON)

    def begin(self, model: Any, batch: int) -> dict[int, QueryRotation]:
        return {index: QueryRotation.of(layer) for index, layer in evicting_layers(model).items()}

    def score(self, slots: Slots) -> Scores:
        mean, covariance = slots.query_moments
        # (R q) . k = q . (R^T k), so turning the keys back leaves the moments as they are.
        now = slots.now[..., None, None]
        keys = slots.memory[slots.layer].mean_over(slots.keys, 1 - now - self.horizon, self.horizon)
        spread = einsum("bgksi,bgkhij->bgkhsj", keys, covariance, jnp.float32)
        logits = jnp.sum((mean[..., None, :] + spread / 2) * keys[:, :, :, None], axis=-1)
        candidates = slots.filled & (slots.positions >= self.sinks)
        attention = jax.nn.softmax(logits, where=candidates[:, :, None, None]).mean(axis=3)
        norms = jnp.linalg.norm(slots.values.astype(jnp.float32), axis=-1)
        return jnp.mean((attention + self.epsilon) * norms, axis=2)
