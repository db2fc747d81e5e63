"""The training loop that all tasks share: it steps, validates, logs, saves and resumes."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs.sections import TrainConfig
from kvlab.errors import KvlabError
from kvlab.model.stacking import relaid
from kvlab.parallel import hosts, sharding
from kvlab.parallel.chips import PEAK_TFLOPS
from kvlab.report.progress import progress_bar
from kvlab.train import batches, interrupts
from kvlab.train.log import Diverged, Log, Metrics, Tracker, check_finite
from kvlab.train.optimizer import init_optimizer
from kvlab.train.step import Loss, train_step


@dataclass(frozen=True)
class Task:
    """A model, loss and data for `Trainer`. The batch iterators yield only this host's rows."""

    label: str
    shapes: Any  # the abstract model
    init: Callable[[], Any]  # a new model, on the mesh
    loss: Loss
    train_batches: Callable[[int, Sequence[int]], Iterator[Any]]  # (steps taken, rows)
    validation_batches: Callable[[int, Sequence[int]], Iterable[Any]]  # (batch size, rows)
    description: dict[str, Any]  # metadata saved with each checkpoint
    tokens_per_row: int
    flops_per_token: float
    fixed: tuple[Any, ...] = ()  # further arguments of the loss, which get no gradient
    stacked: Any = None  # the abstract model with its layers stacked, if the steps scan over them


@dataclass(frozen=True)
class Outcome:
    """A trained model, with its final validation loss and logged metrics."""

    model: Any
    val_loss: float
    metrics: list[Metrics]


@dataclass(frozen=True)
class Trainer:
    """Runs a `Task`, and with a `folder` saves checkpoints and resumes from them."""

    task: Task
    config: TrainConfig
    folder: RunFolder | None = None
    mesh: Mesh | None = None
    tracker: Tracker | None = None
    progress: bool = False
    # For a run in stages, which share one schedule and one order of batches.
    first_step: int = 0
    last_step: int | None = None

    def run(self) -> Outcome:
        """Trains to the last step, from the folder's newest intact checkpoint if it has one."""
        hosts.refuse_separate_copies()
        try:
            with self.folder.claim() if self.folder else contextlib.nullcontext():
                return self._run()
        except Diverged as error:
            kept = "No checkpoint had been saved."
            if self.folder and (saved := self.folder.checkpoints.steps()):
                kept = f"The checkpoint of step {saved[-1]} is kept in {self.folder.path}."
            raise KvlabError(
                f"{error} {kept} Try a lower learning rate or more warm-up, with another --out."
            ) from None

    @property
    def _end(self) -> int:
        return self.last_step or self.config.steps

    def _run(self) -> Outcome:
        task, config, folder = self.task, self.config, self.folder
        start, model, optimizer = self._starting_point()
        if folder and start == self._end:
            val_loss = folder.checkpoints.at(start).description["val_loss"]
            return Outcome(model, val_loss, folder.metrics())
        stream = task.train_batches(start, batches.local_rows(config.batch_size, self.mesh))
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(self._log(start))
            should_stop = stack.enter_context(interrupts.deferred()) if folder else lambda: False
            if folder:
                writer = folder.checkpoints.writer(config.keep_checkpoints, config.last_stable_step)
                save = stack.enter_context(writer)
            show = stack.enter_context(progress_bar(task.label, config.steps, self.progress))
            for step in range(start + 1, self._end + 1):
                batch = batches.place(next(stream), config.batch_size, self.mesh)
                model, optimizer, metrics = train_step(
                    task.loss, config, model, optimizer, batch, step - 1, *task.fixed
                )
                log.add(step, metrics)
                show(step)
                last, stopping, val_loss = step == self._end, should_stop(), None
                if last or step % config.val_every == 0:
                    with log.off_the_clock():
                        val_loss = self.validate(model)
                    log.flush(val_loss=val_loss)
                    show(step, f"validation loss {val_loss:.3f}")
                is_due = step % config.checkpoint_every == 0 or step == config.last_stable_step
                if folder and (last or stopping or is_due):
                    log.flush()
                    with log.off_the_clock():
                        # A step's loss precedes its update, so check the new weights too.
                        check_finite(step, {"val_loss": self.validate(model, max_batches=1)})
                        folder.before_saving()
                        description = task.description | {"val_loss": val_loss}
                        model, optimizer = self._laid_out(task.shapes, model, optimizer)
                        save(step, description, weights=model, optimizer=optimizer)
                        if not last:
                            model, optimizer = self._laid_out(task.stacked, model, optimizer)
                if stopping:  # leaving the stack waits for the save, and then raises
                    message = "Interrupted. Saving step %d, from which the same command resumes."
                    logging.getLogger("kvlab").warning(message, step)
                    break
        assert val_loss is not None
        (model,) = self._laid_out(task.shapes, model)
        return Outcome(model, val_loss, log.rows)

    def _laid_out(self, shapes: Any, *state: Any) -> tuple[Any, ...]:
        """Stacks or unstacks the model, and any optimiser state after it, to match `shapes`."""
        if self.task.stacked is None:
            return state
        like = shapes, jax.eval_shape(functools.partial(init_optimizer, self.config), shapes)
        return relaid(state, like[: len(state)], self.mesh)

    def _starting_point(self) -> tuple[int, Any, Any]:
        """Returns (steps taken, model, optimiser state), restored from a checkpoint or new."""
        init = functools.partial(init_optimizer, self.config, steps_taken=self.first_step)
        if not (self.folder and (checkpoints := self.folder.checkpoints).steps()):
            (model,) = self._laid_out(self.task.stacked, self.task.init())
            return self.first_step, model, sharding.create(init, self.mesh, model)

        def read(step: int) -> tuple[int, Any, Any]:
            checkpoint = checkpoints.at(step)
            model = checkpoint.read("weights", self.task.shapes, self.mesh)
            if step == self._end:
                return step, model, None
            shapes = jax.eval_shape(init, self.task.shapes)
            optimizer = checkpoint.read("optimizer", shapes, self.mesh)
            model, optimizer = self._laid_out(self.task.stacked, model, optimizer)
            return step, model, optimizer

        return checkpoints.read_newest(read)

    def validate(self, model: Any, max_batches: int | None = None) -> float:
        """Returns the model's mean loss on the validation batches."""
        size = self.config.batch_size // self.config.microbatches(sharding.batch_shards(self.mesh))
        stream = self.task.validation_batches(size, batches.local_rows(size, self.mesh))
        placed = (batches.place(x, size, self.mesh) for x in itertools.islice(stream, max_batches))
        return mean_loss(self.task.loss, model, placed, *self.task.fixed)

    @contextlib.contextmanager
    def _log(self, start: int) -> Iterator[Log]:
        folder, tracker, config = self.folder, self.tracker, self.config
        tokens = config.batch_size * self.task.tokens_per_row
        rates: Metrics = {"tokens_per_s": tokens}
        if peak := config.peak_tflops or PEAK_TFLOPS.get(jax.devices()[0].device_kind):
            devices = self.mesh.size if self.mesh else 1
            # Causal attention counts as half of full attention, and recomputation does not count.
            rates["mfu"] = tokens * self.task.flops_per_token / (devices * peak * 1e12)
        sinks = [sink.log for sink in (folder, tracker) if sink]
        log = Log(folder.begin(start) if folder else [], config.log_every, rates, sinks)
        if tracker:
            tracker.start(folder.run_id if folder else None, self.task.label)
        failed = True
        try:
            yield log
            failed = False
        finally:
            if tracker:
                tracker.finish(log.rows, failed)


def mean_loss(loss: Loss, model: Any, stream: Iterable[Any], *fixed: Any) -> float:
    """Returns the loss per counted token over all batches of `stream`."""
    sums = jax.device_get([_summed_loss(loss, model, batch, *fixed) for batch in stream])
    return math.fsum(x["loss"] for x in sums) / max(sum(int(x["count"]) for x in sums), 1)


@functools.partial(jax.jit, static_argnums=0)
def _summed_loss(loss: Loss, model: Any, batch: Any, *fixed: Any) -> dict[str, jax.Array]:
    return loss(model, batch, False, *fixed)[1]
