"""Converts a model to low-rank KV (LRKV) attention, and allocates ranks within a budget."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvlab.compression.budget import cached_values, values_allowed
from kvlab.compression.calibration import Statistics
from kvlab.compression.factors import absorbing_arrays, fit_factors
from kvlab.compression.source import (
    SIDES,
    Arrays,
    Layer,
    assemble,
    converted_config,
    grouped_layers,
    linear_arrays,
)
from kvlab.configs.config import Config
from kvlab.model.decoder import Decoder
from kvlab.model.ranks import rank_settings


def total_rank(model: Decoder, ratio: float) -> int:
    """Returns the largest sum of ranks, over all layers' keys and values, that fits the budget."""
    layers = grouped_layers(model)
    groups, sides = next(iter(layers.values())).groups, 2 * len(layers)
    # QK-norm may cache a scale, at rank 0 or above it.
    least = max(cached_values(_config(model, r)) - r * groups * sides for r in (0, 1))
    most = least + model.config.head_dim * groups * sides
    return (values_allowed(model, ratio, least, most, "LRKV") - least) // groups


def uniform_ranks(model: Decoder, total: int) -> np.ndarray:
    """Returns equal ranks as [layer, key or value], with 0 for linear attention layers."""
    layers, ranks = list(grouped_layers(model)), np.zeros((model.config.num_layers, 2), int)
    ranks[layers] = total // (2 * len(layers))
    return ranks


def greedy_ranks(model: Decoder, statistics: Mapping[int, Statistics], total: int) -> np.ndarray:
    """Allocates `total` to the residual columns, in any layer, that reduce KL divergence most."""
    uniform = uniform_ranks(model, total)
    gains = np.full((*uniform.shape, model.config.head_dim), -1.0)
    for index, source in grouped_layers(model).items():
        layer = Layer.read(source)
        for place, side in enumerate(SIDES):
            gains[index, place] = fit_factors(layer, statistics[index], side, uniform.max()).gains
    best = np.argsort(-gains, axis=None, stable=True)[:total]
    return np.bincount(best // gains.shape[-1], minlength=uniform.size).reshape(uniform.shape)


def to_lrkv(
    model: Decoder,
    statistics: Mapping[int, Statistics],
    ranks: np.ndarray,
    max_ranks: np.ndarray | None = None,
) -> Decoder:
    """Returns the model converted to LRKV, with factors optimised for `ranks`.

    With `max_ranks`, it keeps that many columns, so that a rank search has spare ones.
    """
    max_ranks = ranks if max_ranks is None else max_ranks
    layers = {
        index: _arrays(Layer.read(layer), statistics[index], ranks[index], max_ranks[index])
        for index, layer in grouped_layers(model).items()
    }
    return assemble(model, _config(model, max_ranks), layers)


def _arrays(
    layer: Layer, statistics: Statistics, ranks: np.ndarray, max_ranks: np.ndarray
) -> Arrays:
    whole = [fit_factors(layer, statistics, *pair) for pair in zip(SIDES, ranks, strict=True)]
    keys, values = whole
    arrays = absorbing_arrays(
        layer, statistics, keys.basis, values.basis, values.first(ranks[1]).projection
    )
    for side, factors, rank in zip(SIDES, whole, max_ranks, strict=True):
        factors = factors.first(rank)
        arrays |= linear_arrays(f"{side}.shared", factors.shared)
        arrays |= linear_arrays(f"{side}.residual.down", factors.down)
        arrays[f"{side}.residual.kernel"] = factors.up.mT
    return arrays | ({} if layer.key_gain is None else {"key.norm.gain": layer.key_gain})


def _config(model: Decoder, ranks: Any) -> Config:
    settings = {
        "lrkv.num_kv_heads": next(iter(grouped_layers(model).values())).groups,
        "lrkv.rotary": "rebuild",
        "lrkv.residual_bias": "qkv" in model.config.biases,
    }
    ranks = np.broadcast_to(ranks, (model.config.num_layers, 2))
    return converted_config(model, "lrkv", settings | rank_settings(ranks))
