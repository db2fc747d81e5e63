"""The feed-forward layer."""

import jax
from flax import nnx
from jax import Array

from kvlab.attention import AttentionConfig, linear
from kvlab.parallel.sharding import constrain

MATRICES = {"gelu": 2, "swiglu": 3}


class MLP(nnx.Module):
    """A GELU or SwiGLU feed-forward layer."""

    def __init__(self, kind: str, hidden: int, config: AttentionConfig, rngs: nnx.Rngs) -> None:
        self.gate = (
            linear(config.width, hidden, config, rngs, role="mlp") if kind == "swiglu" else None
        )
        self.up = linear(config.width, hidden, config, rngs, role="mlp")
        self.down = linear(hidden, config.width, config, rngs, config.output_init_scale, role="mlp")

    def __call__(self, x: Array) -> Array:
        up = constrain(self.up(x), "batch . hidden")
        if self.gate is None:
            return self.down(jax.nn.gelu(up))
        return self.down(jax.nn.silu(constrain(self.gate(x), "batch . hidden")) * up)
