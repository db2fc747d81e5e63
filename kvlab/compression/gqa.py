"""Converts a model to grouped-query attention (GQA) with fewer KV heads.

Neighbouring heads are aligned and merged, by the low-rank KV factorisation at rank 0.
"""

from collections.abc import Mapping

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
from kvlab.model.decoder import Decoder
from kvlab.parallel.mesh import divisors


def kv_heads(model: Decoder, ratio: float) -> int:
    """Returns the largest number of KV heads that fits the budget and divides the original."""
    groups, whole = next(iter(grouped_layers(model).values())).groups, cached_values(model.config)
    allowed = values_allowed(model, ratio, whole // groups, whole, "GQA")
    return max(count for count in divisors(groups) if count * whole // groups <= allowed)


def to_gqa(model: Decoder, statistics: Mapping[int, Statistics], count: int) -> Decoder:
    """Returns the model converted to `count` KV heads per layer."""
    layers = {
        index: _arrays(Layer.read(layer), statistics[index], count)
        for index, layer in grouped_layers(model).items()
    }
    return assemble(model, converted_config(model, "gqa", {"gqa.num_kv_heads": count}), layers)


def _arrays(layer: Layer, statistics: Statistics, count: int) -> Arrays:
    size = len(layer.key) // count
    merged = [slice(first, first + size) for first in range(0, len(layer.key), size)]
    fits = {s: [fit_factors(layer, statistics, s, 0, x).first(0) for x in merged] for s in SIDES}
    key_basis, value_basis = (np.concatenate([x.basis for x in fits[side]]) for side in SIDES)
    values = np.concatenate([x.projection for x in fits["value"]])
    arrays = absorbing_arrays(layer, statistics, key_basis, value_basis, values)
    for side in SIDES:
        arrays |= linear_arrays(side, np.stack([x.shared for x in fits[side]]))
    return arrays
