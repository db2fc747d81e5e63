"""Logs training metrics to Weights & Biases (wandb). A wandb failure never stops training."""

import contextlib
import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvlab.errors import import_extra
from kvlab.parallel import hosts
from kvlab.report.sharing import shareable
from kvlab.train.log import Metrics

_SETTINGS = {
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


@dataclass
class Tracker:
    """A wandb run, which only the first host writes to."""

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
                settings=wandb.Settings(**_SETTINGS),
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
