"""The output head as a separate pytree, so that a loss can differentiate it alone."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kvlab.layers.cpu import vocabulary_product
from kvlab.parallel.sharding import constrain


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """The projection from hidden states to logits."""

    table: Float[Array, "vocab width"]
    dtype: str = field(metadata={"static": True})
    divisor: float = field(metadata={"static": True})

    @jax.named_scope("output_head")
    def __call__(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        logits = vocabulary_product(hidden, gathered(self.table), jnp.dtype(self.dtype))
        return logits / self.divisor


def gathered(table: Array) -> Array:
    """All-gathers an embedding table along its width, so XLA does not shard activations there."""
    return constrain(table, "vocab")
