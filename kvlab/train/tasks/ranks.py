"""Learns how to divide low-rank KV (LRKV) attention's total rank among layers' keys and values.

The model is built with spare low-rank columns, and a learned real-valued rank for each layer's keys
and values says how many are active. A shift common to all ranks keeps their sum on the budget at
every step, so there is no penalty to tune. The gates are straight-through estimators: the forward
pass is binary, since weights would otherwise grow to cancel a soft gate, and the backward pass uses
a sigmoid.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs.config import Config
from kvlab.configs.training import TrainConfig
from kvlab.data.corpus import Batch
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.model.ranks import gated, ranks_of
from kvlab.parallel import hosts, sharding
from kvlab.train.loop import Outcome, Trainer
from kvlab.train.optimizer import rate_share
from kvlab.train.step import Loss

# Each step adds uniform noise of this size to the ranks, so that columns near the cut-off are
# trained, and the gradient samples them both active and inactive.
_JITTER = 2.0
_TRAVEL = 2.0  # the furthest that a rank can move in the search, in multiples of its spare columns


def search_steps(config: TrainConfig, folder: RunFolder | None = None) -> int:
    """Returns the number of steps spent learning ranks, which is the first half of the run.

    A run that was extended keeps the ranks that it learned at its first length.
    """
    names = (x.name for x in files.entries(folder.path)) if folder else ()
    ends = (re.fullmatch(r"metrics-ended-at-(\d+)\.jsonl", name) for name in names)
    return min([config.steps, *(int(x[1]) for x in ends if x)]) // 2


def check_searchable(config: Config, settings: TrainConfig) -> None:
    if not search_steps(settings):
        raise KvlabError("Learning ranks needs training. Give --steps of at least 2.")
    rotates_factors = config.lrkv.rotary == "factored" and not config.lrkv.whole_keys
    if rotates_factors and config.position_kind == "rope":
        raise KvlabError(
            "With lrkv.rotary = factored, a rank sets its own frequencies, so it cannot change. "
            "Use the rebuild form."
        )


def search_ranks(trainer: Trainer, wide: Config, start: np.ndarray) -> tuple[Outcome, np.ndarray]:
    """Trains weights and ranks together, and returns the outcome and the integer ranks.

    The task's model has the maximum ranks of `wide`, and the search begins at the ranks `start`.
    """
    task, config, max_ranks = trainer.task, trainer.config, ranks_of(wide)
    steps, folder = search_steps(config, trainer.folder), trainer.folder
    distance = config.learning_rate * float(jnp.sum(rate_share(config)(jnp.arange(steps))))
    loss = _Gating(
        task.loss, start, max_ranks, _TRAVEL * max((max_ranks - start).max(), 1) / distance
    )
    searching = dataclasses.replace(
        task,
        label=f"{task.label}, learning ranks",
        shapes={"model": task.shapes, "moves": jax.ShapeDtypeStruct((start.size,), jnp.float32)},
        init=lambda: {
            "model": task.init(),
            "moves": sharding.create(lambda: jnp.zeros(start.size), trainer.mesh),
        },
        loss=loss,
        description={},
    )
    if folder:
        with folder.claim():  # writes run.json before the subfolder exists
            folder = RunFolder(folder.path / "rank-search", {"task": "rank search"}, {})
    outcome = dataclasses.replace(trainer, task=searching, folder=folder, last_step=steps).run()
    ranks = np.asarray(loss.ranks(jnp.asarray(hosts.fetch(outcome.model["moves"]))))
    return dataclasses.replace(outcome, model=outcome.model["model"]), _rounded(
        ranks, start, max_ranks
    )


@dataclass(frozen=True, eq=False)
class _Gating:
    """Wraps a model's loss so that it also depends on `moves`, the learned offsets of the ranks."""

    loss: Loss
    start: np.ndarray
    max_ranks: np.ndarray
    speed: float  # ranks per unit of a move

    def __call__(self, state: Any, batch: Batch, *rest: Any) -> tuple[Array, dict[str, Array]]:
        key = jax.random.key(jnp.sum(batch.tokens))  # so that a resumed run draws the same
        jitter = jax.random.uniform(key, self.start.shape, minval=-_JITTER, maxval=_JITTER)
        margins = (
            (self.ranks(state["moves"]) + jitter)[..., None] - np.arange(self.max_ranks.max()) - 0.5
        )
        gates = _straight_through(jax.nn.sigmoid(margins), (margins > 0).astype(jnp.float32))
        return self.loss(gated(state["model"], gates), batch, *rest)

    def ranks(self, moves: Array) -> Array:
        """Returns the real-valued ranks, shifted by bisection so that they sum to the budget."""
        moves, used = moves.reshape(self.start.shape), jnp.asarray(self.max_ranks > 0)
        wanted = self.start + self.speed * lax.stop_gradient(moves)

        def halve(_: Any, bounds: Array) -> Array:
            over = jnp.clip(wanted - bounds.mean(), 0, self.max_ranks).sum() > self.start.sum()
            return bounds.at[jnp.where(over, 0, 1)].set(bounds.mean())

        shift = lax.fori_loop(
            0, 32, halve, jnp.array([(wanted - self.max_ranks).min(), wanted.max()])
        )
        # The gradient omits `speed`: Adam is scale-invariant, but gradient clipping is not.
        centred = used * (moves - jnp.sum(used * moves) / jnp.maximum(used.sum(), 1))
        return _straight_through(centred, jnp.clip(wanted - shift.mean(), 0, self.max_ranks))


def _straight_through(smooth: Array, value: Array) -> Array:
    """Returns `value` in the forward pass, with the gradient of `smooth`."""
    return lax.stop_gradient(value) + (smooth - lax.stop_gradient(smooth))


def _rounded(ranks: np.ndarray, start: np.ndarray, max_ranks: np.ndarray) -> np.ndarray:
    """Rounds the ranks to integers with the same sum as `start`, by largest remainder."""
    columns = np.arange(max_ranks.max())
    margins = np.where(columns < max_ranks[..., None], ranks[..., None] - columns, -np.inf)
    best = np.argsort(-margins, axis=None, stable=True)[: start.sum()]
    return np.bincount(best // max(len(columns), 1), minlength=start.size).reshape(start.shape)
