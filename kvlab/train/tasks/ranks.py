"""Learns how LRKV's ranks should be divided between layers and sides.

The model holds more columns than it may use, and a real number for each layer and side says how
many are on. A shift common to all keeps their sum on the budget at every step, so there is no
penalty to tune. A column is wholly on or off in the forward pass, or its weights would grow to
cancel its gate. The backward pass sees a sigmoid.
"""

import dataclasses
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
from kvlab.model.ranks import gated, ranks_of
from kvlab.parallel import hosts, sharding
from kvlab.train.loop import Outcome, Trainer
from kvlab.train.optimizer import rate_share
from kvlab.train.step import Loss

# Each step's ranks are off by up to this much. Columns near the edge then train, and the gradient
# sees them both on and off.
_JITTER = 2.0
_TRAVEL = 2.0  # how many times its spare columns a rank could move, if every step agreed


def search_steps(config: TrainConfig) -> int:
    return config.steps // 2


def check_searchable(config: Config, settings: TrainConfig) -> None:
    if not search_steps(settings):
        raise KvlabError("Learning ranks takes training. Give --steps of at least 2.")
    if config.lrkv.rotary == "factored" and config.position_kind == "rope":
        raise KvlabError(
            "With lrkv.rotary = factored, a rank sets its own frequencies, so it cannot change. "
            "Use the rebuild form."
        )


def search_ranks(trainer: Trainer, wide: Config, start: np.ndarray) -> tuple[Outcome, np.ndarray]:
    """Runs the first half of the steps. The task's model has all the columns of `wide`."""
    task, config, held = trainer.task, trainer.config, ranks_of(wide)
    steps, folder = search_steps(config), trainer.folder
    distance = config.learning_rate * float(jnp.sum(rate_share(config)(jnp.arange(steps))))
    loss = _Gating(task.loss, start, held, _TRAVEL * max((held - start).max(), 1) / distance)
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
        with folder.claim():  # before anything is inside it
            folder = RunFolder(folder.path / "rank-search", {"task": "rank search"}, {})
    outcome = dataclasses.replace(trainer, task=searching, folder=folder, last_step=steps).run()
    ranks = np.asarray(loss.ranks(jnp.asarray(hosts.fetch(outcome.model["moves"]))))
    return dataclasses.replace(outcome, model=outcome.model["model"]), _rounded(ranks, start, held)


@dataclass(frozen=True, eq=False)
class _Gating:
    """A loss of the model and the ranks' moves, from a loss of the model."""

    loss: Loss
    start: np.ndarray
    held: np.ndarray
    speed: float  # ranks per unit of a move

    def __call__(self, state: Any, batch: Batch, *rest: Any) -> tuple[Array, dict[str, Array]]:
        key = jax.random.key(jnp.sum(batch.tokens))  # so that a resumed run draws the same
        jitter = jax.random.uniform(key, self.start.shape, minval=-_JITTER, maxval=_JITTER)
        margins = (
            (self.ranks(state["moves"]) + jitter)[..., None] - np.arange(self.held.max()) - 0.5
        )
        gates = _with_gradient_of(jax.nn.sigmoid(margins), (margins > 0).astype(jnp.float32))
        return self.loss(gated(state["model"], gates), batch, *rest)

    def ranks(self, moves: Array) -> Array:
        moves, used = moves.reshape(self.start.shape), jnp.asarray(self.held > 0)
        wanted = self.start + self.speed * lax.stop_gradient(moves)

        def halve(_: Any, bounds: Array) -> Array:
            over = jnp.clip(wanted - bounds.mean(), 0, self.held).sum() > self.start.sum()
            return bounds.at[jnp.where(over, 0, 1)].set(bounds.mean())

        shift = lax.fori_loop(0, 32, halve, jnp.array([(wanted - self.held).min(), wanted.max()]))
        # The gradient leaves `speed` out. Adam does not mind, and clipping would.
        centred = used * (moves - jnp.sum(used * moves) / jnp.maximum(used.sum(), 1))
        return _with_gradient_of(centred, jnp.clip(wanted - shift.mean(), 0, self.held))


def _with_gradient_of(smooth: Array, value: Array) -> Array:
    return lax.stop_gradient(value) + (smooth - lax.stop_gradient(smooth))


def _rounded(ranks: np.ndarray, start: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Whole numbers with the sum of `start`: the columns that are furthest inside their rank."""
    columns = np.arange(held.max())
    margins = np.where(columns < held[..., None], ranks[..., None] - columns, -np.inf)
    best = np.argsort(-margins, axis=None, stable=True)[: start.sum()]
    return np.bincount(best // max(len(columns), 1), minlength=start.size).reshape(start.shape)
