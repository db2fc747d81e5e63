"""Linear layers. Parameters are float32, and are cast to the model's dtype in use."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from kvlab.configs.attention import AttentionConfig
from kvlab.kernels_pallas.products import precision_for
from kvlab.layers.cpu import project


def linear(
    inputs: int,
    outputs: int,
    config: AttentionConfig,
    rngs: nnx.Rngs,
    init_scale: float = 1.0,
    *,
    role: str | None = None,
) -> nnx.Linear:
    """Returns a linear layer whose initial outputs have RMS `init_scale` for inputs of RMS 1.

    It has a bias if the config's `biases` list its role: "qkv", "output" or "mlp".
    """
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=role in config.biases,
        dtype=config.dtype,
        precision=precision_for(jnp.dtype(config.dtype)),
        kernel_init=nnx.initializers.normal(init_scale * inputs**-0.5),
        dot_general=project,
        rngs=rngs,
    )


def split_heads(x: Array, heads: int) -> Array:
    """Reshapes the last axis into [heads, head dimension]."""
    return x.reshape(*x.shape[:-1], heads, -1)
