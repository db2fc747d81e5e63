"""Top-k routing for a mixture of experts, and its load-balancing loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kvlab.configs.sections import MoEConfig
from kvlab.kernels_pallas.products import einsum


class Routes(NamedTuple):
    """Each token's chosen experts and their weights, and each row's load-balancing loss."""

    experts: Int[Array, "batch time choice"]  # padding goes to -1, which is no expert
    weights: Float[Array, "batch time choice"]
    balance_loss: Float[Array, " batch"]


class Router(nnx.Module):
    """Chooses each token's top-k experts, in float32 because rounding can change the choice."""

    def __init__(self, width: int, config: MoEConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        init = nnx.initializers.normal(width**-0.5)
        self.projection = nnx.Param(init(rngs.params(), (width, config.num_experts)))
        self.bias = nnx.Param(jnp.zeros(config.num_experts)) if config.biases else None
        # This bias affects which experts are chosen but not their weights, so it has no gradient.
        is_sigmoid = config.router == "sigmoid"
        self.correction = nnx.Param(jnp.zeros(config.num_experts)) if is_sigmoid else None

    def __call__(
        self, x: Float[Array, "batch time width"], real: Bool[Array, "batch time"]
    ) -> Routes:
        config = self.config
        logits = einsum("btw,we->bte", x, self.projection[...], jnp.float32)
        if self.bias is not None:
            logits += self.bias[...]
        if self.correction is None:
            scores, affinity = jax.nn.softmax(logits), logits
        else:
            scores = jax.nn.sigmoid(logits)
            affinity = scores + self.correction[...]
        _, experts = lax.top_k(self._within_best_groups(affinity), config.top_k)
        weights = jnp.take_along_axis(scores, experts, axis=-1)
        weights = config.scale * (_normalised(weights) if config.renormalize else weights)
        experts = jnp.where(real[..., None], experts, -1)
        return Routes(experts, weights, balance_loss(_normalised(scores), experts))

    def _within_best_groups(self, affinity: Array) -> Array:
        """Masks the experts outside the top groups (group-limited routing).

        DeepSeek-V2 scores a group by its best expert, and V3 by its best two.
        """
        config = self.config
        if config.top_groups == config.num_groups:
            return affinity
        groups = affinity.reshape(*affinity.shape[:2], config.num_groups, -1)
        per_group = min(1 if self.correction is None else 2, groups.shape[-1])
        _, best = lax.top_k(lax.top_k(groups, per_group)[0].sum(axis=-1), config.top_groups)
        eligible = jax.nn.one_hot(best, config.num_groups, dtype=bool).any(axis=-2)
        return jnp.where(eligible[..., None], groups, -jnp.inf).reshape(affinity.shape)


def balance_loss(
    probabilities: Float[Array, "batch time expert"], experts: Int[Array, "batch time choice"]
) -> Float[Array, " batch"]:
    """Returns the load-balancing loss (Fedus et al., 2021), which is 1 for uniform routing.

    It is taken over each row, as in DeepSeek-V2, so it does not depend on how a batch is cut up.
    """
    count, real = probabilities.shape[-1], experts[..., :1] >= 0
    load = _normalised(jax.nn.one_hot(experts, count).sum(axis=(1, 2)))
    return count * jnp.sum(load * _normalised(probabilities.sum(axis=1, where=real)), axis=-1)


def _normalised(x: Array) -> Array:
    total = x.sum(axis=-1, keepdims=True)
    return x / jnp.where(total == 0, 1, total)
