"""How much cache some decoding took."""

from collections.abc import Iterable
from typing import NamedTuple


class CacheUsage(NamedTuple):
    """Both byte counts include positions, the policy's state and linear layers' states."""

    tokens: int = 0  # the most that one sequence held in a layer
    cache_bytes: int = 0  # that the longest sequence needed at its peak, without padding
    peak_cache_bytes: int = 0  # that were allocated for the whole batch

    @classmethod
    def peak(cls, usages: Iterable["CacheUsage"]) -> "CacheUsage":
        return cls(*(max(column) for column in zip(cls(), *usages, strict=True)))
