"""The output head, apart from its model, so that a loss can take the gradient of it alone."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.products import einsum
from kvlab.layers.linear import on_one_cpu
from kvlab.parallel.sharding import constrain


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    table: Float[Array, "vocab width"]
    dtype: str = field(metadata={"static": True})
    divisor: float = field(metadata={"static": True})

    @jax.named_scope("output_head")
    def __call__(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        table, dtype = gathered(self.table), jnp.dtype(self.dtype)
        if hidden.ndim == 2 and len(hidden) <= 4 * xla_blocks().few_rows:
            # On the left, a CPU does not repack it. The barrier keeps XLA from swapping them back.
            logits = jax.lax.optimization_barrier(einsum("vw,bw->vb", table, hidden, dtype)).T
        elif on_one_cpu():  # with two leading axes, the backward pass would transpose the logits
            logits = einsum("bw,vw->bv", hidden.reshape(-1, hidden.shape[-1]), table, dtype)
        else:
            logits = einsum("...w,vw->...v", hidden, table, dtype)
        return logits.reshape(*hidden.shape[:-1], -1) / self.divisor


def gathered(table: Array) -> Array:
    """Whole along the width, or the compiler would split the activations there instead."""
    return constrain(table, "vocab")
