"""Learns how to divide low-rank KV (LRKV) attention's total rank among layers' keys and values.

The model is built with spare low-rank columns, and a learned real-valued rank for each layer's keys
and values says how many are active. A shift common to all ranks keeps their sum on the budget at
every step, so there is no penalty to tune. The gates are straight-through estimators: the forward
pass is binary, since weights would otherwise grow to cancel a soft gate, and the backward pass uses
a sigmoid.
"""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from matplotlib.figure import Figure

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs.config import Config
from kvlab.configs.sections import TrainConfig
from kvlab.data.corpus import Batch
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.model.ranks import gated, ranks_of
from kvlab.parallel import hosts, sharding
from kvlab.report import plots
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
            "Use the rebuild form: --set lrkv.rotary=rebuild."
        )


def search_ranks(trainer: Trainer, wide: Config, start: np.ndarray) -> tuple[Outcome, np.ndarray]:
    """Trains weights and ranks together, and returns the outcome and the integer ranks.

    The task's model has the maximum ranks of `wide`, and the search begins at the ranks `start`.
    """
    task, config, max_ranks = trainer.task, trainer.config, ranks_of(wide)
    steps, folder = search_steps(config, trainer.folder), trainer.folder
    distance = config.learning_rate * float(jnp.sum(rate_share(config)(jnp.arange(steps))))
    speed = _TRAVEL * max((max_ranks - start).max(), 1) / distance
    loss, moves = _Gating(task.loss, start, max_ranks, speed), lambda: jnp.zeros(start.size)
    searching = replace(
        task,
        label=f"{task.label}, learning ranks",
        shapes={"model": task.shapes, "moves": jax.eval_shape(moves)},
        init=lambda: {"model": task.init(), "moves": sharding.create(moves, trainer.mesh)},
        loss=loss,
        description={},
    )
    if folder:
        with folder.claim():  # writes run.json before the subfolder exists
            folder = RunFolder(folder.path / "rank-search", {"task": "rank search"}, {})
    outcome = replace(trainer, task=searching, folder=folder, last_step=steps).run()
    ranks = np.asarray(loss.ranks(jnp.asarray(hosts.fetch(outcome.model["moves"]))))
    # Rounding by largest remainder keeps the sum.
    columns = np.arange(max_ranks.max())
    margins = np.where(columns < max_ranks[..., None], ranks[..., None] - columns, -np.inf)
    return replace(outcome, model=outcome.model["model"]), allocate(margins, start.sum())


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
        ranks = self.ranks(state["moves"]) + jitter
        margins = ranks[..., None] - np.arange(self.max_ranks.max()) - 0.5
        gates = _straight_through(jax.nn.sigmoid(margins), (margins > 0).astype(jnp.float32))
        return self.loss(gated(state["model"], gates), batch, *rest)

    def ranks(self, moves: Array) -> Array:
        """Returns the real-valued ranks, shifted by bisection so that they sum to the budget."""
        moves, used = moves.reshape(self.start.shape), jnp.asarray(self.max_ranks > 0)
        wanted = self.start + self.speed * lax.stop_gradient(moves)

        def halve(_: Any, bounds: Array) -> Array:
            over = jnp.clip(wanted - bounds.mean(), 0, self.max_ranks).sum() > self.start.sum()
            return bounds.at[jnp.where(over, 0, 1)].set(bounds.mean())

        bounds = jnp.array([(wanted - self.max_ranks).min(), wanted.max()])
        shift = lax.fori_loop(0, 32, halve, bounds)
        # The gradient omits `speed`: Adam is scale-invariant, but gradient clipping is not.
        centred = used * (moves - jnp.sum(used * moves) / jnp.maximum(used.sum(), 1))
        return _straight_through(centred, jnp.clip(wanted - shift.mean(), 0, self.max_ranks))


def _straight_through(smooth: Array, value: Array) -> Array:
    """Returns `value` in the forward pass, with the gradient of `smooth`."""
    return lax.stop_gradient(value) + (smooth - lax.stop_gradient(smooth))


def allocate(gains: np.ndarray, total: int) -> np.ndarray:
    """Divides `total` units of rank among sides, by the largest of `gains` [..., column]."""
    *shape, columns = gains.shape
    best = np.argsort(-gains, axis=None, stable=True)[:total]
    return np.bincount(best // max(columns, 1), minlength=math.prod(shape)).reshape(shape)


def write_rank_plot(config: Config, folder: Path) -> None:
    if hosts.is_first():
        plots.write_png(rank_figure(config), folder / "ranks.png")


def rank_figure(config: Config) -> Figure:
    """Draws each layer's key rank and value rank as bars."""
    figure, (ax,) = plots.panels(1, width=7)
    ranks, layers = ranks_of(config), np.arange(config.num_layers)
    for place, (side, alpha) in enumerate({"Keys": 1.0, "Values": 0.4}.items()):
        if side == "Keys" and config.lrkv.whole_keys:
            continue
        where = layers + 0.4 * place - 0.2
        ax.bar(where, ranks[:, place], 0.4, color=plots.colour("lrkv"), alpha=alpha, label=side)
    ax.set(title="LRKV's ranks", xlabel="Layer", ylabel=f"Rank, of {config.head_dim}")
    ax.locator_params(integer=True, min_n_ticks=1)
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
