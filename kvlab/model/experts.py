"""A dropless mixture of experts: every token reaches all of the experts that it chose."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from kvlab.attention import AttentionConfig, linear
from kvlab.configs.experts import MoEConfig
from kvlab.kernels_pallas import grouped_matmul
from kvlab.model.mlp import MLP
from kvlab.model.router import Router, Routes

Hidden = Float[Array, "batch time width"]


class Experts(nnx.Module):
    """SwiGLU MLPs, stacked."""

    def __init__(self, config: MoEConfig, layer: AttentionConfig, rngs: nnx.Rngs) -> None:
        def stack(inputs: int, outputs: int, scale: float = 1.0) -> nnx.Param:
            init = nnx.initializers.normal(scale * inputs**-0.5)
            return nnx.Param(init(rngs.params(), (config.num_experts, inputs, outputs)))

        self.gate_kernel = stack(layer.width, config.width)
        self.up_kernel = stack(layer.width, config.width)
        self.down_kernel = stack(config.width, layer.width, layer.output_init_scale)

    def __call__(self, x: Hidden, routes: Routes) -> Hidden:
        count, top_k = self.up_kernel.shape[0], routes.experts.shape[-1]
        chosen = jnp.where(routes.experts < 0, count, routes.experts).ravel()
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=count)
        rows = x.reshape(-1, x.shape[-1])[order // top_k]
        gate = grouped_matmul(rows, self.gate_kernel[...], sizes)
        up = grouped_matmul(rows, self.up_kernel[...], sizes)
        rows = grouped_matmul(jax.nn.silu(gate) * up, self.down_kernel[...], sizes)
        # Back in the order of choice, so that a token's sum does not depend on its batch.
        rows = rows[jnp.argsort(order)].reshape(*routes.experts.shape, -1)
        return jnp.sum(rows * routes.weights[..., None], axis=2).astype(x.dtype)


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: MoEConfig, layer: AttentionConfig, rngs: nnx.Rngs) -> None:
        self.router = Router(layer.width, config, rngs)
        self.experts = Experts(config, layer, rngs)
        shared = config.shared_width
        self.shared = MLP("swiglu", shared, layer, rngs) if shared else None
        gated = shared and config.shared_gate
        self.shared_gate = linear(layer.width, 1, layer, rngs) if gated else None

    def __call__(self, x: Hidden, real: Bool[Array, "batch time"]) -> tuple[Hidden, Routes]:
        routes = self.router(x, real)
        out = self.experts(x, routes)
        if self.shared is not None:
            gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x))
            out += gate * self.shared(x)
        return out, routes
