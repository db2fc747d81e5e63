"""A model's decoding state: each layer's KV cache or recurrent state."""

from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Int

from kvlab.model.memory import bytes_of
from kvlab.parallel.sharding import constrain, per_row_axes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """Every layer's KV cache or recurrent state, and each row's next position."""

    layers: tuple[Any, ...]
    next_position: Int[Array, " batch"]

    @property
    def nbytes(self) -> int:
        return bytes_of(self)

    def constrained(self) -> "Cache":
        """Shards the cache as the kernels read it, so that no step moves it between devices."""
        return jax.tree.map(lambda x: constrain(x, per_row_axes(x)), self)
