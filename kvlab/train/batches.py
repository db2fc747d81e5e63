"""Shards batches across hosts, each of which loads only the rows for its own devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kvlab.parallel.sharding import sharding_of


def local_rows(batch_size: int, mesh: Mesh | None) -> list[int]:
    """Returns the indices of the batch rows that this host's devices hold."""
    if mesh is None:
        return list(range(batch_size))
    parts = sharding_of((batch_size,), "batch", mesh).addressable_devices_indices_map((batch_size,))
    return sorted({row for part in parts.values() if part for row in range(batch_size)[part[0]]})


def place(batch: Any, batch_size: int, mesh: Mesh | None) -> Any:
    """Assembles this host's rows of a batch into global arrays, sharded over the mesh."""
    if mesh is None:
        return batch

    def whole(x: np.ndarray) -> jax.Array:
        shape = (batch_size, *x.shape[1:])
        return jax.make_array_from_process_local_data(sharding_of(shape, "batch", mesh), x, shape)

    return jax.tree.map(whole, batch)
