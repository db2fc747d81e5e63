"""Linear attention layers built on the gated delta rule.

These are Gated DeltaNet (Yang et al., arXiv 2412.06464) and Kimi Delta Attention (arXiv
2510.26692).
"""

import abc
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from kvlab.attention.base import Attention, Context, register
from kvlab.configs.attention import AttentionConfig
from kvlab.kernels_pallas import gated_delta_rule
from kvlab.layers.linear import linear, split_heads
from kvlab.layers.norms import rms_norm
from kvlab.parallel.sharding import constrain, time_shards


class ShortConvolution(nnx.Module):
    """A depthwise causal convolution that does not cross the boundaries of packed documents."""

    def __init__(self, channels: int, width: int, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.normal(width**-0.5)
        self.taps = nnx.Param(init(rngs.params(), (width, channels)))

    def __call__(
        self,
        x: Float[Array, "batch time channel"],
        history: Float[Array, "batch past channel"],
        context: Context,
    ) -> tuple[Float[Array, "batch time channel"], Float[Array, "batch past channel"]]:
        """Returns the float32 outputs and the next history: the last width - 1 inputs."""
        past, shards = history.shape[1], time_shards(x.shape[1])
        whole = jnp.concatenate([history, x], axis=1)
        ids = jnp.pad(context.segment_ids, ((0, 0), (past, 0)), constant_values=1)[..., None]
        if shards > 1 and x.shape[1] // shards >= past:
            parts = (
                _with_halos(*y, shards) for y in ((history, x), (ids[:, :past], ids[:, past:]))
            )
            out = jax.vmap(self._convolve, 1, 1)(*parts).reshape(x.shape)
        else:
            out = self._convolve(whole, ids)
        latest = jnp.where(ids == context.last_segment[:, None, None], whole, 0)
        window = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, past))
        return out, window(latest, context.lengths)

    def _convolve(self, x: Array, ids: Array) -> Array:
        """Returns the outputs of all tokens but the first width - 1, which are only read."""
        taps = self.taps[...].astype(x.dtype).astype(jnp.float32)
        past = len(taps) - 1
        time = x.shape[1] - past
        out, *others = (
            jnp.where(ids[:, i : i + time] == ids[:, past:], x[:, i : i + time], 0) * taps[i]
            for i in range(past + 1)
        )
        return sum(others, out)


def _with_halos(history: Array, x: Array, shards: int) -> Float[Array, "batch shard time channel"]:
    """Cuts rows as context parallelism does, and starts each part with the tokens before it."""
    parts = constrain(x.reshape(len(x), shards, -1, x.shape[-1]), "batch time")
    halos = jnp.concatenate([history[:, None], parts[:, :-1, -history.shape[1] :]], axis=1)
    return jnp.concatenate([constrain(halos, "batch time"), parts], axis=2)


class DeltaCache(NamedTuple):
    """A linear attention layer's recurrent state, and its convolution's latest inputs."""

    state: Float[Array, "batch head key value"]  # float32: bf16 would round slow decay away
    history: Float[Array, "batch past channel"]


class Decay(nnx.Module):
    """The forget gate, which maps a projection `a` of the input to a log decay g <= 0.

    g = -exp(log_rate) softplus(a + bias)         without a bound
    g = bound sigmoid(exp(log_rate) (a + bias))   with one
    """

    def __init__(
        self, heads: int, channels: int, lowest_rate: float, bound: float | None, rngs: nnx.Rngs
    ) -> None:
        self.bound = bound
        rate = jax.random.uniform(rngs.params(), (heads,), minval=lowest_rate, maxval=16)
        log_step = jax.random.uniform(
            rngs.params(), (heads * channels,), minval=math.log(0.001), maxval=math.log(0.1)
        )
        self.log_rate = nnx.Param(jnp.log(rate))
        self.bias = nnx.Param(jnp.log(jnp.expm1(jnp.exp(log_step))))  # softplus's inverse

    def __call__(self, a: Array) -> Float[Array, "batch time head channel"]:
        rate = jnp.exp(self.log_rate[...])[:, None]
        a = split_heads(a.astype(jnp.float32) + self.bias[...], len(rate))
        if self.bound is None:
            return -rate * jax.nn.softplus(a)
        return self.bound * jax.nn.sigmoid(rate * a)


class DeltaAttention(Attention):
    """Linear attention by the gated delta rule. Subclasses define the decay and output gate."""

    def __init__(self, config: AttentionConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        delta = config.delta
        self.key_heads = delta.num_key_heads or config.num_heads
        self.heads = delta.num_value_heads or self.key_heads
        self.key_dim = delta.key_dim or config.head_dim
        self.value_dim = delta.value_dim or config.head_dim
        values = self.heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + values
        self.qkv = linear(config.width, channels, config, rngs)
        self.convolution = ShortConvolution(channels, delta.conv_width, rngs)
        self.beta = linear(config.width, self.heads, config, rngs)
        self.output_norm = rms_norm(self.value_dim, config)
        self.output = linear(values, config.width, config, rngs, config.output_init_scale)

    @abc.abstractmethod
    def log_decay(self, x: Array) -> Array:
        raise NotImplementedError

    @abc.abstractmethod
    def output_gate(self, x: Array) -> Array:
        raise NotImplementedError

    def init_cache(self, batch: int, capacity: int) -> DeltaCache:
        width, channels = self.convolution.taps.shape
        return DeltaCache(
            jnp.zeros((batch, self.heads, self.key_dim, self.value_dim), jnp.float32),
            jnp.zeros((batch, width - 1, channels), self.config.dtype),
        )

    def __call__(
        self, x: Float[Array, "batch time width"], context: Context, cache: DeltaCache | None = None
    ) -> tuple[Float[Array, "batch time width"], DeltaCache | None]:
        heads, cache = self.gated_heads(x, context, cache)
        return self.output(heads), cache

    def gated_heads(
        self, x: Float[Array, "batch time width"], context: Context, cache: DeltaCache | None = None
    ) -> tuple[Float[Array, "batch time values"], DeltaCache | None]:
        """Returns the output projection's input, and the updated cache."""
        state, history = self.init_cache(len(x), 0) if cache is None else cache
        qkv, history = self.convolution(self.qkv(x), history, context)
        keys = self.key_heads * self.key_dim
        q, k, v = jnp.split(jax.nn.silu(qkv), [keys, 2 * keys], axis=-1)
        out, state = gated_delta_rule(
            self._l2_normalised_heads(q).astype(x.dtype),
            self._l2_normalised_heads(k).astype(x.dtype),
            split_heads(v, self.heads).astype(x.dtype),
            self.log_decay(x),
            jax.nn.sigmoid(self.beta(x).astype(jnp.float32)),
            initial_state=state,
            segment_ids=context.segment_ids,
        )
        out = self.output_norm(out).reshape(*x.shape[:2], -1) * self.output_gate(x)
        return out, None if cache is None else DeltaCache(state, history)

    def mixing_flops(self, length: int) -> float:
        return 3 * 2 * self.heads * self.key_dim * self.value_dim  # two reads and a write

    def _l2_normalised_heads(self, x: Array) -> Array:
        x = split_heads(x, self.key_heads)
        x *= jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, self.heads // self.key_heads, axis=2)


@register("gdn")
class GatedDeltaNet(DeltaAttention):
    """Gated DeltaNet: delta-rule linear attention with one decay per head."""

    def __init__(self, config: AttentionConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.decay_input = linear(config.width, self.heads, config, rngs)
        self.decay = Decay(self.heads, 1, 1e-4, config.delta.gate_bound, rngs)
        self.gate = linear(config.width, self.heads * self.value_dim, config, rngs)

    def log_decay(self, x: Array) -> Array:
        return self.decay(self.decay_input(x))[..., 0]

    def output_gate(self, x: Array) -> Array:
        return jax.nn.silu(self.gate(x))


@register("kda")
class KimiDeltaAttention(DeltaAttention):
    """Kimi Delta Attention: one decay per key channel, with low-rank decay and gate projections."""

    def __init__(self, config: AttentionConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.decay_down = linear(config.width, self.value_dim, config, rngs)
        self.decay_up = linear(self.value_dim, self.heads * self.key_dim, config, rngs)
        self.decay = Decay(self.heads, self.key_dim, 1.0, config.delta.gate_bound, rngs)
        self.gate_down = linear(config.width, self.value_dim, config, rngs)
        self.gate_up = linear(self.value_dim, self.heads * self.value_dim, config, rngs)

    def log_decay(self, x: Array) -> Array:
        return self.decay(self.decay_up(self.decay_down(x)))

    def output_gate(self, x: Array) -> Array:
        return jax.nn.sigmoid(self.gate_up(self.gate_down(x)))
