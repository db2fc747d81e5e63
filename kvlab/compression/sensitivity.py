"""Corrects calibration's estimates by measuring the KL divergence of trial conversions.

Calibration treats tokens as independent. In fact their errors add up or cancel, to a degree that
differs between layers, so its estimates compare across layers only after `scaled_by_trial`.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.interpolate import PchipInterpolator

from kvlab.compression.calibration import Statistics
from kvlab.compression.factors import ROUGH_ROUNDS, fit_factors
from kvlab.compression.source import (
    SIDES,
    LayerWeights,
    assemble,
    filled,
    grouped_layers,
    linear_arrays,
)
from kvlab.configs import io
from kvlab.data.corpus import Batch
from kvlab.model.decoder import Decoder
from kvlab.model.losses import divergences
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.parallel.hosts import fetch
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import follows_mesh, weight_shardings
from kvlab.train.tasks.ranks import allocate

_MEASURABLE = 1e-7  # nats per token, above float32's rounding
_ROUNDS, _BATCHES_PER_ROUND = 3, 3
_FITTED_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the full rank
_LARGEST_CORRECTION = 4.0  # errors may cancel, so that a side seems to do no harm at all

Side = tuple[int, int]  # a layer, and 0 for its keys or 1 for its values


def scaled_by_trial(
    model: Decoder, statistics: Mapping[int, Statistics], batch: Batch
) -> dict[int, Statistics]:
    """Returns the statistics, rescaled so that estimated and measured KL divergence agree.

    Each trial compresses only the keys or the values of one layer, to a third of the full rank.
    """
    model, rank = _with_biases(model), model.config.head_dim // 3
    shapes = jax.eval_shape(lambda same: same, model)
    original, real, scaled = _hidden(model, batch), batch.segment_ids != 0, {}
    for index, source in grouped_layers(model).items():
        layer, known, metrics = LayerWeights.read(source), statistics[index], {}
        for side in SIDES:
            error, estimated = _conversion_error(layer, known, side, rank)
            changed = {index: linear_arrays(side, getattr(layer, side) + error)}
            trial = filled(shapes, model, changed)
            measured = max(float(_mean_kl(trial, _hidden(trial, batch), original, real)), 0)
            scale = (measured + _MEASURABLE) / (estimated + _MEASURABLE)
            metrics[side] = scale * known.metrics[side]
        scaled[index] = replace(known, metrics=metrics)
    return scaled


def _conversion_error(
    layer: LayerWeights, statistics: Statistics, side: str, rank: int
) -> tuple[np.ndarray, float]:
    """Returns what a rough fit at `rank` adds to a projection, and the KL estimated for that."""
    fit = fit_factors(layer, statistics, side, rank, rounds=ROUGH_ROUNDS)
    error = fit.first(rank).projection - getattr(layer, side)
    error[..., -1] -= error @ statistics.mean
    return error, np.sum(statistics.metrics[side] @ error * (error @ statistics.moments)) / 2


def _with_biases(model: Decoder) -> Decoder:
    """Returns the same model with query, key and value biases, which can cancel an error's mean."""
    if "qkv" in model.config.biases:
        return model
    config = io.resolve(model.config, {"biases": sorted({*model.config.biases, "qkv"})})
    zeros = {
        index: {f"{x}.bias": np.zeros(getattr(layer, x).out_features) for x in ("query", *SIDES)}
        for index, layer in grouped_layers(model).items()
    }
    return assemble(model, config, zeros)


@jax.jit
def _hidden(model: Decoder, batch: Batch) -> Array:
    return model.hidden_states(batch.tokens, batch.segment_ids).hidden


@jax.jit
def _mean_kl(model: Decoder, hidden: Array, original: Array, real: Array) -> Array:
    # The output head is a large part of a trial's work, so it reads every second position.
    return jnp.mean(divergences(model, hidden[:, ::2], original[:, ::2]), where=real[:, ::2])


def learned_ranks(
    model: Decoder,
    statistics: Mapping[int, Statistics],
    total: int,
    factored: np.ndarray,
    batches: Iterator[Batch],
) -> np.ndarray:
    """Returns ranks [layer, key or value] that sum to `total`, and are 0 where not `factored`.

    A fit is tuned to its rank, so its last column is worth far more than the next, and it makes its
    own rank look best. Each rank is therefore judged only by a fit that was made for it.

    Calibration estimates each side's cost at every rank. Each round converts at the best ranks so
    far, measures each side's share of the KL divergence, and corrects the scale of its estimates.
    """
    model = _with_biases(model)
    layers = grouped_layers(model)
    sides = [(int(index), int(place)) for index, place in np.argwhere(factored)]

    def fit(side: Side, rank: int) -> tuple[np.ndarray, float]:
        index, place = side
        return _conversion_error(
            LayerWeights.read(layers[index]), statistics[index], SIDES[place], rank
        )

    costs = np.stack([_cost_curve(fit, side, model.config.head_dim) for side in sides])
    corrections = []
    ranks = allocate(-np.diff(costs), total)
    for _ in range(_ROUNDS):
        errors, estimated = zip(*map(fit, sides, ranks), strict=True)
        some = itertools.islice(batches, _BATCHES_PER_ROUND)
        measured = _shares_of_kl(model, dict(zip(sides, errors, strict=True)), some)
        corrections.append(_log_correction(measured, np.array(estimated)))
        ranks = allocate(-np.diff(np.exp(np.mean(corrections, axis=0))[:, None] * costs), total)
    table = np.zeros(factored.shape, int)
    table[factored] = ranks
    return table


def _cost_curve(
    fit: Callable[[Side, int], tuple[np.ndarray, float]], side: Side, size: int
) -> np.ndarray:
    """Returns the estimated KL divergence at each rank from 0 to `size`, from fits at a few."""
    fitted = sorted({int(share * size) for share in _FITTED_SHARES})
    costs = np.minimum.accumulate([*(fit(side, rank)[1] for rank in fitted), 0.0])
    # Costs fall nearly exponentially but end at 0, so their fourth root is what is smooth.
    return PchipInterpolator([*fitted, size], costs**0.25)(np.arange(size + 1)) ** 4


def _log_correction(measured: np.ndarray, estimated: np.ndarray) -> np.ndarray:
    """Returns the log ratios of measured to estimated cost, less the factor that all share."""
    floor = 0.01 * estimated.mean() + 1e-30  # leaves negligible costs uncorrected
    rescaled = measured * estimated.sum() / max(measured.sum(), 1e-30)
    ratios = (rescaled + floor) / (estimated + floor)
    return np.log(np.clip(ratios, 1 / _LARGEST_CORRECTION, _LARGEST_CORRECTION))


def _shares_of_kl(
    model: Decoder, errors: Mapping[Side, np.ndarray], batches: Iterator[Batch]
) -> np.ndarray:
    """Returns the KL's derivative by the size of each side's error, with all of them present."""
    changes = [
        linear_arrays(f"blocks.{index}.attention.{SIDES[place]}", error.astype(np.float32))
        for (index, place), error in errors.items()
    ]
    placed = [jax.device_put(x, weight_shardings(x, mesh_of(model))) for x in changes]
    return np.sum([fetch(_gradient(model, placed, x)) for x in batches], axis=0, dtype=float)


@jax.jit
@follows_mesh
def _gradient(model: Decoder, errors: list[dict[str, Array]], batch: Batch) -> Array:
    weights, original = named_arrays(model), model.hidden_states(batch.tokens, batch.segment_ids)

    def kl(sizes: Array) -> Array:
        changed = {
            name: (weights[name] + size * x).astype(weights[name].dtype)
            for size, error in zip(sizes, errors, strict=True)
            for name, x in error.items()
        }
        student = with_arrays(model, weights | changed)
        hidden = student.hidden_states(batch.tokens, batch.segment_ids).hidden
        return jnp.sum(divergences(model, hidden, original.hidden), where=batch.segment_ids != 0)

    return jax.grad(kl)(jnp.ones(len(errors)))
