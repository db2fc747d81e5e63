"""Expected Attention (Devoto et al., arXiv 2510.00636)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.attention import SoftmaxAttention
from kvlab.attention.grouped import GQA
from kvlab.attention.lrkv import LRKV
from kvlab.attention.mla import MLA
from kvlab.configs.attention import FIX_FACTORS, Rope
from kvlab.configs.fields import check_count
from kvlab.configs.limits import LIMITS
from kvlab.errors import KvlabError
from kvlab.kernels_pallas.products import cos_sin, einsum
from kvlab.layers.rope import frequencies, query_scale
from kvlab.retention.base import Scores, Slots, check_number, evicting_layers, register
from kvlab.retention.policies.periodic import PeriodicPolicy


class QueryRotation(NamedTuple):
    """At position p, RoPE turns x into x cos(p frequency) + x[partner] sin(p frequency)."""

    frequency: Float[np.ndarray, " key"]  # negative for a pair's first channel, 0 without RoPE
    partner: Int[np.ndarray, " key"]
    growth: tuple[Any, Any] | None = None  # the arguments of `query_scale`, if the layer has it

    @classmethod
    def of(cls, layer: SoftmaxAttention) -> "QueryRotation":
        """Returns the layer's rotation, and refuses a variant that rotates in an unknown way."""
        if switch := layer.config.rope_switch:
            raise KvlabError(
                "expected-attention averages RoPE over future positions, and LongRoPE changes it "
                f"past {switch:,} tokens. {FIX_FACTORS}"
            )
        parts = _rotated_parts(layer)
        width = sum(size for size, _ in parts)
        frequency, partner = np.zeros(width, np.float32), np.arange(width, dtype=np.int32)
        start = 0
        for size, rope in parts:
            if size and rope is not None:
                first, second = start + np.arange(rope.rotated(size)).reshape(2, -1)
                frequency[second] = frequencies(size, rope)[: len(second)]
                frequency[first] = -frequency[second]
                partner[first], partner[second] = second, first
            start += size
        rotation = cls(frequency, partner)
        if type(layer).queries not in (GQA.queries, LRKV.queries, MLA.queries):
            _check(rotation, layer)
        elif (rope := layer.config.rope) and (beta := rope.scaling.llama_4_scaling_beta):
            growth = np.array(beta, np.float32), np.array(rope.scaling.original_context, np.int32)
            return rotation._replace(growth=growth)
        return rotation

    def mean_over(self, x: Float[Array, "... key"], first: Array | int, count: int) -> Array:
        """Returns the mean of `x` rotated to each of `count` positions, from `first` on."""
        cos, sin = cos_sin((first + (count - 1) / 2) * self.frequency)
        turns = self.frequency / (2 * np.pi)
        shrinking = jnp.sinc(count * turns) / jnp.sinc(turns)  # the Dirichlet kernel
        return shrinking * (x * cos + x[..., self.partner] * sin)


def _rotated_parts(layer: SoftmaxAttention) -> list[tuple[int, Rope | None]]:
    """Returns the width and the RoPE of each part of a query that is rotated by itself."""
    head_dim, rope = layer.config.head_dim, layer.config.rope
    width = layer.shapes_of(type(layer).queries).shape[-1]
    if isinstance(layer, MLA):
        return [(head_dim, None), (width - head_dim, layer._rope)]
    if isinstance(layer, LRKV):
        return [(head_dim, rope), (width - head_dim, rope)]
    return [(width, rope)]


def _check(rotation: QueryRotation, layer: SoftmaxAttention) -> None:
    positions = jnp.array([[0, 1, 100]])
    x = jax.random.normal(jax.random.key(0), (layer.config.width,), layer.config.dtype)
    found = layer.queries(jnp.tile(x, (1, 3, 1)), positions)[0].astype(jnp.float32)
    expected = rotation.mean_over(found[0], positions[0, :, None, None], 1)
    if jnp.linalg.norm(found - expected) > 0.02 * jnp.linalg.norm(found):  # bf16 rounds by 0.004
        raise KvlabError(
            f"expected-attention cannot tell how {type(layer).__name__} rotates its queries. It "
            "needs rotate(query, positions, config.rope) as their last step. Use another policy."
        )


_MAX_EPSILON = 10**6  # attention is at most 1, so in float32 little of it is left beside this


@register("expected-attention")
@dataclass(frozen=True, kw_only=True)
class ExpectedAttention(PeriodicPolicy):
    """Keeps the tokens with the most expected attention from future queries, times value norm.

    Future queries are modelled as Gaussian, with the mean and covariance of those so far, under
    RoPE's mean rotation over the next `horizon` positions. For a key k, that gives
    E[exp(q . k)] = exp(mean . k + k . covariance k / 2).

    From Devoto et al., arXiv 2510.00636. By default it has no window.

    Each query head stores a covariance of head size by head size, which `cache_bytes` counts.
    """

    sinks: int = 4
    horizon: int = 512  # how many future positions the rotation is averaged over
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

    def layer_memory(self, memory: dict[int, QueryRotation], layer: int) -> QueryRotation:
        return memory[layer]

    def score(self, slots: Slots) -> Scores:
        mean, covariance = slots.query_moments
        # (R q) . k = q . (R^T k), so turning the keys back leaves the moments as they are.
        now = slots.now[..., None, None]
        keys = slots.memory.mean_over(slots.keys, 1 - now - self.horizon, self.horizon)
        if slots.memory.growth is not None:  # the queries' factor, halfway through the horizon
            keys *= query_scale(now + self.horizon // 2, *slots.memory.growth)
        spread = einsum("bgksi,bgkhij->bgkhsj", keys, covariance, jnp.float32)
        logits = jnp.sum((mean[..., None, :] + spread / 2) * keys[:, :, :, None], axis=-1)
        candidates = slots.filled & (slots.positions >= self.sinks)
        attention = jax.nn.softmax(logits, where=candidates[:, :, None, None]).mean(axis=3)
        norms = jnp.linalg.norm(slots.values.astype(jnp.float32), axis=-1)
        return jnp.mean((attention + self.epsilon) * norms, axis=2)
