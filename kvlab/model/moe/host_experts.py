"""Offloaded expert weights, held in host memory."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from kvlab.errors import KvlabError
from kvlab.model.weights import checksums

KERNELS = ("gate_kernel", "up_kernel", "down_kernel")
NOT_RESIDENT = (
    "This model's experts are on the host. Give expert_slots to generate or to an evaluation, and "
    "for anything else load it without experts_on_host."
)


class Store:
    """One layer's expert weights in pinned host memory, for asynchronous copies to the device."""

    def __init__(self, stacks: Mapping[str, Any]) -> None:
        pinned = jax.sharding.SingleDeviceSharding(
            jax.local_devices()[0], memory_kind="pinned_host"
        )
        each = zip(*(np.asarray(stacks[name]) for name in KERNELS), strict=True)
        self.experts = jax.block_until_ready([jax.device_put(x, pinned) for x in each])

    @functools.cached_property
    def checksums(self) -> dict[str, int]:
        """The checksums that the stacked expert weights would have in bfloat16."""
        arrays = (dict(zip(KERNELS, map(np.asarray, x), strict=True)) for x in self.experts)
        sums = [checksums(x, "bfloat16") for x in arrays]
        return {name: sum(x[name] for x in sums) % 2**32 for name in KERNELS}


class HostExperts(nnx.Module):
    """A placeholder for a layer's experts while their weights are offloaded to the host.

    The store is not an attribute, because jit's cache keys would then keep it alive.
    """

    def __init__(self, store: Store) -> None:
        _STORES[self] = store

    @property
    def store(self) -> Store:
        if self not in _STORES:
            raise KvlabError("A copy of a model has none of its host's experts. Use the original.")
        return _STORES[self]

    def __call__(self, *inputs: Any) -> jax.Array:
        raise KvlabError(NOT_RESIDENT)


_STORES = weakref.WeakKeyDictionary[HostExperts, Store]()
