"""Chooses the conversion that `compress` applies, and checks that it can meet the budget."""

from collections.abc import Callable, Mapping

import numpy as np

from kvlab.compression import gqa, lrkv, mla
from kvlab.compression.calibration import Statistics
from kvlab.compression.source import grouped_layers
from kvlab.errors import KvlabError, unknown
from kvlab.model.decoder import Decoder

_METHODS, _RANKS = ("lrkv", "mla", "gqa"), ("uniform", "greedy", "learned")
# Maps calibration statistics to the converted model, and its initial ranks if they will be learned.
Converter = Callable[[Mapping[int, Statistics]], tuple[Decoder, np.ndarray | None]]


def converter(model: Decoder, method: str, ranks: str | None, ratio: float) -> Converter:
    """Returns the method's conversion function, after checking that it can meet the budget."""
    if method == "mla":
        width = mla.cache_width(model, ratio)
        return lambda statistics: (mla.to_mla(model, statistics, width), None)
    if method == "gqa":
        count = gqa.kv_heads(model, ratio)
        return lambda statistics: (gqa.to_gqa(model, statistics, count), None)
    total, size = lrkv.total_rank(model, ratio), model.config.head_dim

    def to_lrkv(statistics: Mapping[int, Statistics]) -> tuple[Decoder, np.ndarray | None]:
        if ranks == "uniform":
            return lrkv.to_lrkv(model, statistics, lrkv.uniform_ranks(model, total)), None
        start = lrkv.greedy_ranks(model, statistics, total)
        if ranks == "greedy":
            return lrkv.to_lrkv(model, statistics, start), None
        max_ranks = np.zeros_like(start)
        layers = list(grouped_layers(model))
        max_ranks[layers] = np.minimum(start[layers] + max(size // 8, 2), size)
        return lrkv.to_lrkv(model, statistics, start, max_ranks), start

    return to_lrkv


def checked_ranks(method: str, ranks: str | None, steps: int) -> str | None:
    """Validates the options, and returns the rank allocation to use, or None without LRKV."""
    if method not in _METHODS:
        raise KvlabError(unknown("method", str(method), _METHODS))
    if ranks is not None and ranks not in _RANKS:
        raise KvlabError(unknown("kind of ranks", str(ranks), _RANKS))
    if method != "lrkv":
        if ranks not in (None, "uniform"):
            raise KvlabError(f"Only LRKV has ranks by layer. Leave --ranks out for {method}.")
        return None
    if ranks == "learned" and steps < 2:
        raise KvlabError("Learning ranks needs distilling. Give --steps, or use --ranks greedy.")
    return ranks or "greedy"
