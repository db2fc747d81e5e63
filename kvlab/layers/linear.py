"""Projections and norms. Parameters are float32, and are cast to the model's dtype in use."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from kvlab.configs.attention import AttentionConfig
from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.products import precision_for
from kvlab.kernels_pallas.target import target_platform
from kvlab.parallel.sharding import current_mesh

_DEPTH = 16


def linear(
    inputs: int,
    outputs: int,
    config: AttentionConfig,
    rngs: nnx.Rngs,
    init_scale: float = 1.0,
    *,
    role: str | None = None,
) -> nnx.Linear:
    """A projection that at first scales a unit input to `init_scale`.

    It has a bias if the config's `biases` list its role: "qkv", "output" or "mlp".
    """
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=role in config.biases,
        dtype=config.dtype,
        precision=precision_for(jnp.dtype(config.dtype)),
        kernel_init=nnx.initializers.normal(init_scale * inputs**-0.5),
        dot_general=_project,
        rngs=rngs,
    )


def on_one_cpu() -> bool:
    return target_platform() == "cpu" and not current_mesh()


def _project(x: Array, kernel: Array, *dimensions: Any, **options: Any) -> Array:
    if not on_one_cpu() or x.dtype != jnp.float32:
        return jax.lax.dot_general(x, kernel, *dimensions, **options)
    # With two leading axes, XLA would transpose the outputs' gradient to find the kernel's.
    rows = x.reshape(-1, x.shape[-1])
    if not 1 < len(rows) <= xla_blocks().few_rows or len(kernel) % _DEPTH:
        return (rows @ kernel).reshape(*x.shape[:-1], -1)
    # For a few rows, a CPU spends longer repacking a whole matrix than reading it.
    pieces = rows.reshape(len(rows), len(kernel) // _DEPTH, _DEPTH).swapaxes(0, 1)
    pieces @= kernel.reshape(-1, _DEPTH, kernel.shape[1])
    return pieces.sum(axis=0).reshape(*x.shape[:-1], -1)


class RMSNorm(nnx.Module):
    """Unlike Flax's, it offers its two factors apart, which absorbed decoding needs."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.gain = nnx.Param(jnp.ones(width))
        self.epsilon: float | None = epsilon  # None leaves only the gain

    def inverse_rms(self, x: Array) -> Array:
        if self.epsilon is None:
            return jnp.ones_like(x[..., :1], jnp.float32)
        mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
        return jax.lax.rsqrt(mean_square + self.epsilon)

    def __call__(self, x: Array) -> Array:
        return (x * self.inverse_rms(x) * self.gain[...]).astype(x.dtype)


class LayerNorm(RMSNorm):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__(width, epsilon)
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        centred = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        return (super().__call__(centred) + self.bias[...]).astype(x.dtype)


NORMS = {"rms": RMSNorm, "layer": LayerNorm}


def rms_norm(width: int, config: AttentionConfig) -> RMSNorm:
    return RMSNorm(width, config.norm_epsilon)


def qk_norm(width: int, config: AttentionConfig) -> RMSNorm | None:
    return rms_norm(width, config) if config.qk_norm else None


def optional(layer: nnx.Module | None, x: Array) -> Array:
    return x if layer is None else layer(x)


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, -1)
