"""Checks and logs training metrics, to the run's folder and to Weights & Biases (wandb)."""

import contextlib
import json
import logging
import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from kvlab.errors import KvlabError, import_extra
from kvlab.parallel import hosts
from kvlab.report.provenance import shareable

Metrics = dict[str, float]
_WANDB_SETTINGS = {
    "init_timeout": 60,
    "console": "off",
    "reinit": "create_new",  # a run that the user's program has started stays `wandb.run`
    # These would send the command line, the program's path and the names of the user and machine.
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "host": "",
}


class Diverged(KvlabError):
    """Raised when a training metric is NaN or infinite."""


def check_finite(step: int, metrics: Metrics) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(f"Training stopped at step {step}: {name} is {json.dumps(value)}.")


class Log:
    """Collects training metrics and throughput, and passes every `every`-th row to the sinks.

    `rates` maps each per-second metric to its amount per step, such as the tokens in a batch.
    """

    def __init__(
        self,
        rows: list[Metrics],
        every: int,
        rates: Metrics,
        sinks: Sequence[Callable[[Metrics], None]],
    ) -> None:
        self.rows, self._every, self._rates, self._sinks = rows, every, rates, sinks
        self._started = time.monotonic() - (rows[-1]["seconds"] if rows else 0)
        self._pending: tuple[int, dict[str, jax.Array]] | None = None
        self._mark: tuple[int, float] | None = None  # (step, time) at the timing interval's start

    def add(self, step: int, metrics: dict[str, jax.Array]) -> None:
        """Queues a step's metrics. They are read one step later, so the devices never idle."""
        self.flush()
        self._pending = (step, metrics)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Excludes the enclosed time, such as validation or saving, from the throughput."""
        jax.block_until_ready(self._pending)
        paused = time.monotonic()
        yield
        if self._mark:
            self._mark = (self._mark[0], self._mark[1] + time.monotonic() - paused)

    def flush(self, **validation: float) -> None:
        """Fetches the metrics that `add` queued, and raises `Diverged` if any is not finite.

        They are logged at step 1, at every `every`-th step, and whenever `validation` metrics are
        given, which join the same row.
        """
        if self._pending is None:
            return
        (step, pending), self._pending = self._pending, None
        loss_first = sorted(pending, key=lambda name: name != "loss")
        metrics = {name: float(pending[name]) for name in loss_first} | validation
        check_finite(step, metrics)
        mark, now = self._mark, time.monotonic()
        self._mark = mark or (step, now)  # the first step compiles, so it is never timed
        if validation or step == 1 or step % self._every == 0:
            if mark and now > mark[1]:
                steps_per_s = (step - mark[0]) / (now - mark[1])
                metrics |= {name: steps_per_s * amount for name, amount in self._rates.items()}
            self.rows.append({"step": step, **metrics, "seconds": round(now - self._started, 3)})
            self._mark = (step, now)
            for sink in self._sinks:
                sink(self.rows[-1])


@dataclass
class Tracker:
    """A wandb run, which only the first host writes to. Its failure never stops training."""

    project: str  # PROJECT or ENTITY/PROJECT
    config: Mapping[str, Any]
    by_layer: Mapping[str, Sequence[float]]  # each becomes a bar chart
    _wandb: Any = field(default=None, init=False)
    _run: Any = field(default=None, init=False)

    def start(self, run_id: str | None, name: str) -> None:
        """Starts the wandb run, or resumes the one that has this `run_id`."""
        if not hosts.is_first():
            return
        with self._guard():
            self._wandb = wandb = import_extra("wandb", "wandb")
            entity, _, project = self.project.rpartition("/")
            self._run = wandb.init(
                entity=entity or None,
                project=project,
                id=run_id or uuid.uuid4().hex[:12],  # never the user's WANDB_RUN_ID
                name=name,
                config=shareable(self.config),
                resume="allow",
                settings=wandb.Settings(**_WANDB_SETTINGS),
            )
            # A resumed run repeats some steps, which wandb's built-in step counter would reject.
            self._run.define_metric("*", step_metric="step")
            for title, values in self.by_layer.items():
                table = wandb.Table(columns=["layer", title], data=[*map(list, enumerate(values))])
                self._run.log({f"{title}_by_layer": wandb.plot.bar(table, "layer", title, title)})

    def log(self, row: Metrics) -> None:
        if self._run is not None:
            with self._guard():
                self._run.log(dict(row))

    def finish(self, rows: Sequence[Metrics], failed: bool) -> None:
        if self._run is None:
            return
        with self._guard():
            keys = ["loss", "val_loss"]
            steps = [[row["step"] for row in rows if key in row] for key in keys]
            losses = [[row[key] for row in rows if key in row] for key in keys]
            if all(steps):
                curves = self._wandb.plot.line_series(steps, losses, keys, "Loss", "step")
                self._run.log({"loss_curves": curves})
            self._run.finish(exit_code=int(failed))

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logging.getLogger("kvlab").warning("Training goes on without wandb: %s", error)
