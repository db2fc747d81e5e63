"""The summary slot: one key and value for each key head, which stand in for all evicted tokens.

Softmax would give their many small weights to the tokens that stay. The slot holds weighted means
of their keys and values, and takes that attention back, as in LESS (Dong et al., arXiv 2402.09398).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.cache.moves import repeated
from kvlab.kernels_pallas.products import einsum

_NO_WEIGHT = -1e30  # the log weight of nothing; an infinity would give NaN
_HIDDEN = -1e4  # the logit of an empty summary, which a kernel can multiply


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SummaryWeights:
    """One layer's fitted weights. With any leading axes they are several layers'.

    An evicted token's log weight is linear in its unit key, its unit value and its rating, and
    falls by `decay` at each later token. A query head's logit for the summary is

        gain * query . mean key + mass_gain * log(total weight) + probe . unrotated query + bias.
    """

    by_key: Float[Array, "*layer key_head key"]
    by_value: Float[Array, "*layer key_head value"]
    by_rating: Float[Array, "*layer key_head"]
    decay: Float[Array, "*layer key_head"]
    gain: Float[Array, "*layer head"]
    mass_gain: Float[Array, "*layer head"]
    probe: Float[Array, "*layer head key"]
    bias: Float[Array, "*layer head"]


class Tokens(NamedTuple):
    """The tokens that a summary may absorb, with the whole keys and values of every key head."""

    keys: Float[Array, "batch key_head n key"]
    values: Float[Array, "batch key_head n value"]
    ratings: Float[Array, "batch group n"]
    positions: Int[Array, "batch group n"]


class Summary(NamedTuple):
    """What one layer has evicted from each row."""

    key: Float[Array, "batch key_head key"]
    value: Float[Array, "batch key_head value"]
    log_weight: Float[Array, "batch key_head"]  # as of position 0, so that no step must decay it

    @classmethod
    def empty(
        cls, batch: int, heads: int, key: int, value: int, dtype: Any = "float16"
    ) -> "Summary":
        """bfloat16 would be too coarse for a running mean."""
        means = (jnp.zeros((batch, heads, width), dtype) for width in (key, value))
        return cls(next(means), next(means), jnp.full((batch, heads), _NO_WEIGHT, jnp.float32))

    def absorbing(
        self, weights: SummaryWeights, tokens: Tokens, evicted: Bool[Array, "batch group n"]
    ) -> "Summary":
        """Returns the summary with the evicted tokens. The others' values must be finite too."""
        heads = self.key.shape[1]
        ratings, positions, evicted = (repeated(x, heads, 1) for x in (*tokens[2:], evicted))
        keys, values = (x.astype(jnp.float32) for x in tokens[:2])
        logs = _projected(keys, weights.by_key) + _projected(values, weights.by_value)
        logs += weights.by_rating[:, None] * ratings
        logs = jnp.where(evicted, logs + weights.decay[:, None] * positions, _NO_WEIGHT)
        top = jax.lax.stop_gradient(jnp.maximum(self.log_weight, logs.max(axis=2)))
        old, new = jnp.exp(self.log_weight - top), evicted * jnp.exp(logs - top[..., None])
        total = old + new.sum(axis=2)

        def mean(so_far: Array, x: Array) -> Array:
            summed = old[..., None] * so_far + einsum("bhn,bhnw->bhw", new, x, jnp.float32)
            limit = jnp.finfo(so_far.dtype).max.astype(jnp.float32)
            return (summed / total[..., None]).clip(-limit, limit).astype(so_far.dtype)

        return Summary(mean(self.key, keys), mean(self.value, values), top + jnp.log(total))

    def logits(
        self,
        weights: SummaryWeights,
        queries: Float[Array, "batch time head key"],
        unrotated: Float[Array, "batch time head key"],
        positions: Int[Array, "batch time"],
    ) -> Float[Array, "batch time head"]:
        """Takes scaled queries, after and before RoPE."""
        key, log_weight = (self._by_head(x, queries.shape[2]) for x in (self.key, self.log_weight))
        is_empty, decay = log_weight <= _NO_WEIGHT, repeated(weights.decay, queries.shape[2], 0)
        log_mass = jnp.where(is_empty, 0, log_weight) - decay * positions[..., None]
        products = weights.gain[:, None] * key * queries + weights.probe * unrotated
        logits = products.sum(axis=3) + weights.mass_gain * log_mass + weights.bias
        return jnp.where(is_empty, _HIDDEN, logits.clip(_HIDDEN))

    def mixed_into(
        self, outputs: Float[Array, "batch time head value"], logits: Array, log_sum_exp: Array
    ) -> Array:
        """Gives the summary its share of a softmax beside the slots that gave these outputs."""
        share = jax.nn.sigmoid(logits - log_sum_exp)[..., None]
        return outputs + share * (self._by_head(self.value, outputs.shape[2]) - outputs)

    @staticmethod
    def _by_head(x: Array, heads: int) -> Array:
        return repeated(x.astype(jnp.float32), heads, 1)[:, None]


def _projected(x: Float[Array, "batch head n width"], onto: Float[Array, "head width"]) -> Array:
    return jnp.sum(x * onto[:, None], axis=3) * jax.lax.rsqrt(jnp.sum(x * x, axis=3) + 1e-12)
