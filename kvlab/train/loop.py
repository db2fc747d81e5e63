"""The one training loop: stepping, validating, logging, saving and resuming."""

import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs.training import TrainConfig
from kvlab.errors import KvlabError
from kvlab.model.weights import named_arrays
from kvlab.progress import progress_bar
from kvlab.train.optimizer import make_optimizer
from kvlab.train.step import Loss, train_step

Metrics = dict[str, float]


@dataclass(frozen=True)
class Task:
    """What is trained, on what."""

    label: str
    init: Callable[[], Any]  # a new model
    loss: Loss
    train_batches: Callable[[int], Iterator[Any]]  # from a count of steps already taken
    validation_batches: Callable[[], Iterable[Any]]
    describe: Callable[[Any], dict[str, Any]]  # what a checkpoint says of the model


@dataclass(frozen=True)
class Outcome:
    model: Any
    val_loss: float
    metrics: list[Metrics]


def train(task: Task, config: TrainConfig, folder: RunFolder | None, progress: bool) -> Outcome:
    """Trains to `config.steps`, from the folder's newest checkpoint if it has one."""
    saved = folder.checkpoints.steps() if folder else []
    start = saved[-1] if saved else 0

    def init_optimizer(model: Any) -> Any:
        return make_optimizer(config).init(named_arrays(model))

    if folder and saved:
        model = folder.checkpoints.read(start, "weights", jax.eval_shape(task.init))
        if start == config.steps:
            val_loss = folder.checkpoints.description(start)["val_loss"]
            return Outcome(model, val_loss, folder.metrics())
        optimizer = folder.checkpoints.read(
            start, "optimizer", jax.eval_shape(init_optimizer, model)
        )
    else:
        model = task.init()
        optimizer = init_optimizer(model)
    if folder:
        folder.begin(start)
    log = _Log(config, folder)
    with progress_bar(task.label, config.steps, progress) as show:
        for step, batch in zip(
            range(start + 1, config.steps + 1), task.train_batches(start), strict=False
        ):
            model, optimizer, metrics = train_step(
                task.loss, config, model, optimizer, batch, step - 1
            )
            # The previous step is read only now, so that the device always has work queued.
            log.flush()
            log.hold(step, metrics)
            show(step)
            last = step == config.steps
            val_loss = None
            if last or step % config.val_every == 0:
                val_loss = mean_loss(task.loss, model, task.validation_batches())
                log.flush(val_loss=val_loss)
                show(step, f"validation loss {val_loss:.3f}")
            if folder and (last or step % config.checkpoint_every == 0):
                log.flush()
                # A step's loss is from before its update, so it cannot vouch for these weights.
                probe = itertools.islice(task.validation_batches(), 1)
                log.check_finite(step, {"val_loss": mean_loss(task.loss, model, probe)})
                description = task.describe(model) | {"val_loss": val_loss}
                folder.checkpoints.write(
                    step, description, config.keep_checkpoints, weights=model, optimizer=optimizer
                )
    assert val_loss is not None
    return Outcome(model, val_loss, log.rows)


def mean_loss(loss: Loss, model: Any, batches: Iterable[Any]) -> float:
    sums = jax.device_get([_summed_loss(loss, model, batch) for batch in batches])
    return math.fsum(x["loss"] for x in sums) / max(sum(int(x["count"]) for x in sums), 1)


@functools.partial(jax.jit, static_argnums=0)
def _summed_loss(loss: Loss, model: Any, batch: Any) -> dict[str, jax.Array]:
    return loss(model, batch, False)[1]


class _Log:
    """Checks every step's metrics, and records some."""

    def __init__(self, config: TrainConfig, folder: RunFolder | None) -> None:
        self.config, self.folder = config, folder
        self.rows = folder.metrics() if folder else []
        self._started = time.monotonic() - (self.rows[-1]["seconds"] if self.rows else 0)
        self._held: tuple[int, dict[str, jax.Array]] | None = None

    def hold(self, step: int, metrics: dict[str, jax.Array]) -> None:
        self._held = (step, metrics)

    def flush(self, **validation: float) -> None:
        if self._held is None:
            return
        (step, held), self._held = self._held, None
        metrics = {name: float(held[name]) for name in sorted(held, key="loss".__ne__)} | validation
        self.check_finite(step, metrics)
        if validation or step == 1 or step % self.config.log_every == 0:
            seconds = round(time.monotonic() - self._started, 3)
            self.rows.append({"step": step, **metrics, "seconds": seconds})
            if self.folder:
                self.folder.log(self.rows[-1])

    def check_finite(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                saved = self.folder.checkpoints.steps() if self.folder else []
                kept = "No checkpoint had been saved."
                if self.folder and saved:
                    kept = f"The checkpoint of step {saved[-1]} is kept in {self.folder.path}."
                raise KvlabError(
                    f"Training stopped at step {step}: {name} is {json.dumps(value)}. "
                    f"{kept} Try a lower learning rate or more warm-up, with another --out."
                )
