"""Fits DynTS's predictor to labelled traces, and compares it with a position-only baseline."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.configs.sections import TrainConfig
from kvlab.kernels_pallas.padding import round_up
from kvlab.parallel.sharding import batch_shards, create
from kvlab.retention.policies.predictor import Predictor
from kvlab.train.loop import Task
from kvlab.train.tasks.dynts.labels import Labelled
from kvlab.train.tasks.token_labels import Batches, Quality

ROW_TOKENS, _BATCH_ROWS = 32, 16
_POSITION_BINS = 256


def _rows_of(traces: Sequence[Labelled]) -> list[tuple[Labelled, int]]:
    """Splits traces into batch rows of `ROW_TOKENS` tokens, each as (trace, first token)."""
    return [(trace, start) for trace in traces for start in range(0, trace.length, ROW_TOKENS)]


def training_config(train: Sequence[Labelled], epochs: int, rate: float, mesh: Any) -> TrainConfig:
    """Returns the trainer's settings for `epochs` passes over the traces."""
    rows = round_up(_BATCH_ROWS, batch_shards(mesh))
    steps = max(epochs * len(_rows_of(train)) // rows, 1)
    every: Any = {"val_every": max(steps // 5, 1), "checkpoint_every": max(steps // 5, 500)}
    return TrainConfig(steps=steps, batch_size=rows, learning_rate=rate, **every)


def predictor_task(
    new: Callable[[], Predictor],
    train: Sequence[Labelled],
    held_out: Sequence[Labelled],
    batch_size: int,
    seed: int,
    mesh: Any,
) -> Task:
    """Returns the task of regressing each token's importance on its hidden state."""
    shapes = jax.eval_shape(new)
    width = shapes.input_scale.shape[0]

    def stack(rows: Sequence[tuple[Labelled, int] | None]) -> tuple[np.ndarray, np.ndarray]:
        """Returns a batch of hidden states and targets. A target of -1 marks padding."""
        hidden = np.zeros((len(rows), ROW_TOKENS, width), np.float32)
        targets = np.full(hidden.shape[:2], -1, np.float32)
        for index, row in enumerate(rows):
            if row is not None:
                x, y = row[0].read(row[1], ROW_TOKENS)
                hidden[index, : len(x)], targets[index, : len(y)] = x, y
        return hidden, targets

    def init() -> Predictor:
        sample = np.concatenate([trace.read(0, 256)[0] for trace in train[:64]])
        predictor = new()
        predictor.input_scale[...] = 1 / (np.sqrt(np.mean(sample**2, axis=0)) + 1e-6)
        return predictor

    batches = Batches(_rows_of(train), _rows_of(held_out), stack, batch_size, seed)
    return Task(
        label="predictor",
        shapes=shapes,
        init=lambda: create(init, mesh),
        loss=squared_error,
        train_batches=batches.train,
        validation_batches=batches.validation,
        description={},
        tokens_per_row=ROW_TOKENS,
        flops_per_token=6 * sum(layer.kernel.size for layer in shapes.layers),
    )


def squared_error(predictor: Predictor, batch: Any, remat: bool) -> tuple[Array, dict[str, Array]]:
    hidden, targets = batch
    loss = jnp.sum((predictor(hidden) - targets) ** 2, where=targets >= 0)
    return loss, {"loss": loss, "count": jnp.sum(targets >= 0)}


def predictor_quality(predictor: Predictor, traces: Sequence[Labelled]) -> Quality:
    """Compares the predictor's ratings of held-out traces with their labels."""
    predict = jax.jit(Predictor.__call__)

    def guess(trace: Labelled) -> np.ndarray:
        hidden = np.pad(trace.read()[0], ((0, -trace.length % ROW_TOKENS), (0, 0)))
        rows = hidden.reshape(-1, ROW_TOKENS, hidden.shape[1])
        return np.concatenate([predict(predictor, row) for row in rows])[: trace.length]

    return Quality.of((trace.read()[1], guess(trace)) for trace in traces)


def position_quality(train: Sequence[Labelled], traces: Sequence[Labelled]) -> Quality:
    """Scores a baseline that predicts the mean training label at each thinking position."""
    step = -(-max(trace.length for trace in train) // _POSITION_BINS)
    sums, counts = np.zeros(_POSITION_BINS), np.zeros(_POSITION_BINS)
    for trace in train:
        np.add.at(sums, bins := np.arange(trace.length) // step, trace.read()[1])
        np.add.at(counts, bins, 1)
    seen = np.flatnonzero(counts)
    centres, means = (seen + 0.5) * step - 0.5, sums[seen] / counts[seen]
    return Quality.of((x.read()[1], np.interp(np.arange(x.length), centres, means)) for x in traces)
