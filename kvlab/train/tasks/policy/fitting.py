"""Fits the learned policy's scorer to labelled rows, and divides the budget among the heads.

Each head has one decay. One for each token (TRIM-KV, arXiv 2512.03324), fitted to these labels, did
no better, and needs a second number in every slot.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs.sections import TrainConfig
from kvlab.io.array_files import Arrays, read_part
from kvlab.kernels_pallas.padding import round_up
from kvlab.kernels_pallas.products import einsum
from kvlab.model.block import count_params
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards, create
from kvlab.retention.base import evicting_layers
from kvlab.retention.budgets import shares_by_threshold
from kvlab.retention.policies.learned import SINKS, WINDOW
from kvlab.retention.policies.scorer import Scorer, aged
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.policy.labels import UNKNOWN, bin_ages
from kvlab.train.tasks.policy.rows import RowShape
from kvlab.train.tasks.token_labels import Batches, Quality

_EXAMPLE_TOKENS = 8  # neighbouring tokens, which are read from disk together
_BATCH_SIZE = 32
_INITIAL_DECAY = 1.5
_WIDE, _NARROW = 64, 32  # hidden units
_MAX_SHARE_OF_WEIGHTS = 0.004  # for the hidden layer's, which leaves room for the rest under 0.5%
_TILT, _LINEAR_ABOVE = 0.6, 3.0  # see `_tilted`
_FLOORS = {"use": 1e-9, "recall": 1e-6}  # smaller contributions are not worth telling apart
_SAMPLED_ROWS = 10  # from which the means and the heads' budget shares are estimated

_Example = tuple[Path, int]  # a labelled row's file, and the index of the example's first token


class Scales(NamedTuple):
    """Standardises the features and the labels, so that training starts well from zeros."""

    feature_mean: Float[Array, "layer feature"]
    feature_scale: Float[Array, "layer feature"]
    label_mean: Float[Array, "layer group 2"]
    ages: Float[Array, " bin"]  # of the tokens in each bin of the labels

    @classmethod
    def of(cls, rows: Sequence[Path], ages: np.ndarray) -> "Scales":
        def means(row: Arrays) -> list[np.ndarray]:
            x = row["features"].astype(np.float32)
            use, recall = (np.ma.array(_log(row, x), mask=row[x] == UNKNOWN) for x in _FLOORS)
            labels = np.ma.stack([use[..., 0].mean(axis=0), recall.mean(axis=0)], axis=-1)
            return [x.mean(axis=0), (x**2).mean(axis=0), labels.filled(0)]

        each = zip(*(means(read_part(x)) for x in _sampled(rows)), strict=True)
        mean, square, labels = (np.mean(x, axis=0, dtype=np.float32) for x in each)
        # A feature that hardly varies here may vary elsewhere, and must not be blown up.
        deviation = np.sqrt(np.maximum(square - mean**2, 0.01 * square) + 1e-6)
        return cls(mean, 1 / deviation, labels, ages)  # type: ignore[arg-type]

    def folded_into(self, scorer: Scorer, dtype: str = "float32") -> Scorer:
        """Returns the scorer that takes plain features and gives plain labels."""
        weight = scorer.hidden_weight * self.feature_scale[..., None]
        weight = weight.astype(dtype)  # before the shift, which must undo it as it is rounded
        shift = einsum("lf,lfh->lh", self.feature_mean, weight, jnp.float32)
        return replace(
            scorer,
            hidden_weight=weight,
            hidden_bias=scorer.hidden_bias - shift,
            output_bias=scorer.output_bias + self.label_mean,
            decay=scorer.decay + _INITIAL_DECAY,
        )


def schedule(model: Decoder, tokens: int, epochs: int, learning_rate: float) -> TrainConfig:
    """Returns the settings for `epochs` passes over this many labelled tokens."""
    batch_size = round_up(_BATCH_SIZE, batch_shards(mesh_of(model)))
    steps = max(epochs * (tokens // _EXAMPLE_TOKENS) // batch_size, 1)
    return TrainConfig(
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=0.1,
        warmup_steps=steps // 10,
        final_rate_share=0.0,
        val_every=max(steps // 5, 1),
        checkpoint_every=max(steps // 5, 500),
    )


def fit_scorer(
    model: Decoder,
    splits: tuple[list[Path], list[Path]],
    shape: RowShape,
    config: TrainConfig,
    seed: int,
    run: RunFolder,
    progress: bool,
    is_version_1: bool,
) -> Scorer:
    """Regresses each token's log labels on its features, given training and held-out rows.

    A run that made a scorer of version 1 gives that scorer again, which is wide and in float32.
    """
    mesh, scales = mesh_of(model), Scales.of(splits[0], bin_ages(shape))
    layers, fingerprint = evicting_layers(model), model.fingerprint()
    starts = range(0, shape.length, _EXAMPLE_TOKENS)
    train, held_out = ([(row, start) for row in rows for start in starts] for rows in splits)
    (count, width), groups = scales.feature_mean.shape, scales.label_mean.shape[1]
    is_small = count * width * _WIDE <= _MAX_SHARE_OF_WEIGHTS * count_params(model)
    hidden = _WIDE if is_small or is_version_1 else _NARROW

    def init() -> Scorer:
        weight = jax.random.normal(jax.random.key(seed), (count, width, hidden)) / width**0.5
        shapes = [(hidden,), (hidden, groups, 2), (groups, 2), (groups,), (groups,)]
        zeros: Any = (jnp.zeros((count, *x)) for x in shapes)
        return Scorer(weight, *zeros, layers=tuple(layers), model=fingerprint)  # type: ignore[misc]

    def read(example: _Example | None) -> Arrays:
        path, start = example or train[0]
        arrays = read_part(path, slice(start, start + _EXAMPLE_TOKENS))
        # None pads a batch: unknown labels add nothing to the loss.
        return arrays | {x: np.full_like(arrays[x], UNKNOWN) for x in _FLOORS if not example}

    def stack(examples: Sequence[_Example | None]) -> Arrays:
        return jax.tree.map(lambda *x: np.stack(x), *map(read, examples))

    batches = Batches(train, held_out, stack, config.batch_size, seed)
    task = Task(
        label="scorer",
        shapes=jax.eval_shape(init),
        init=lambda: create(init, mesh),
        loss=label_error,
        train_batches=batches.train,
        validation_batches=batches.validation,
        description={},
        tokens_per_row=_EXAMPLE_TOKENS,
        flops_per_token=6 * count * width * hidden,
        fixed=(scales,),
    )
    dtype = "float32" if is_version_1 else "float16"
    trained = Trainer(task, config, run, mesh, None, progress).run().model
    return scales.folded_into(jax.tree.map(hosts.fetch, trained), dtype)


def label_error(
    scorer: Scorer, batch: Any, remat: bool, scales: Scales
) -> tuple[Array, dict[str, Array]]:
    scorer = scales.folded_into(scorer)
    outputs = jax.vmap(Scorer.predict, (0, 2), 2)(scorer, batch["features"])
    guesses = {
        "use": aged(outputs[..., :1], scorer.decay[..., None], scales.ages),
        "recall": outputs[..., 1],
    }
    known = {name: batch[name] != UNKNOWN for name in guesses}
    use, recall = (_log(batch, name, jnp) - x for name, x in guesses.items())
    loss = jnp.sum(_tilted(use), where=known["use"]) + jnp.sum(recall**2, where=known["recall"])
    return loss, {"loss": loss, "count": sum(x.sum() for x in known.values())}  # type: ignore[dict-item]


def _tilted(error: Array) -> Array:
    """Equals a small error's square, but charges more for too low a guess than for too high a one.

    Most of a head's loss comes from a few tokens. The squared error of logarithms would fit the
    geometric mean of a token's use, which ignores them. This fits the mean of use ** `_TILT`.
    """
    x = _TILT * error
    rising = jnp.exp(x.clip(None, _LINEAR_ABOVE)) * (1 + jax.nn.relu(x - _LINEAR_ABOVE))
    return 2 * (rising - x - 1) / _TILT**2


def finished(scorer: Scorer, model: Decoder, recall_weight: float, rows: Sequence[Path]) -> Scorer:
    """Applies the recall weight, and gives each head its share of these rows' best tokens."""
    groups = [x.independent_groups for x in evicting_layers(model).values()]
    weights = np.log(np.array([1, max(recall_weight, 1e-30)], np.float32))
    scorer = replace(scorer, output_bias=scorer.output_bias + weights)
    ratings = np.stack([_rate(scorer, read_part(x)["features"]) for x in _sampled(rows)])
    length = ratings.shape[1]
    scores = np.asarray(aged(ratings, scorer.decay, length - np.arange(length)[:, None, None]))
    scores = scores[:, SINKS : length - min(WINDOW, length // 8)].reshape(-1, *scores.shape[2:])
    shares = shares_by_threshold([scores[:, i, :n].T for i, n in enumerate(groups)])
    return replace(scorer, shares=jnp.array([np.pad(x, (0, max(groups) - len(x))) for x in shares]))


def quality(scorer: Scorer, rows: Sequence[Path]) -> tuple[Quality, Quality]:
    """Returns how well each head's tokens are ranked, by their use and by their recall."""
    pairs: tuple[list, list] = [], []
    for row in map(read_part, rows):
        guesses = np.asarray(_predict(scorer, row["features"]))
        for output, labels in enumerate((row["use"][..., 0], row["recall"])):
            for head in np.ndindex(labels.shape[1:]):
                true, guessed = labels[:, *head], guesses[:, *head, output]
                if (known := true != UNKNOWN).any():
                    pairs[output].append((true[known], guessed[known]))
    return Quality.of(pairs[0]), Quality.of(pairs[1])


_predict, _rate = (jax.jit(jax.vmap(x, (0, 1), 1)) for x in (Scorer.predict, Scorer.rate))


def _log(labels: Any, name: str, library: Any = np) -> Any:
    return library.log(labels[name].clip(0) + _FLOORS[name])


def _sampled(rows: Sequence[Path]) -> Sequence[Path]:
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1)]
