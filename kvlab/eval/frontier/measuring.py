"""Measures a setup's quality and speed on the text, and its accuracy on any tasks."""

import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kvlab.data import ruler
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.errors import KvlabError
from kvlab.eval.frontier.folder import FrontierFolder, Measurement
from kvlab.eval.frontier.solving import Setup
from kvlab.eval.frontier.texts import ScoredText
from kvlab.eval.reasoning import reasoning
from kvlab.eval.reasoning_results import wilson_interval
from kvlab.eval.recall import check_task, recall
from kvlab.eval.recall_prompts import make_prompt
from kvlab.eval.windows import WindowScores, reference_of, score_windows, window_batches
from kvlab.inference.scoring import Reference
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.problems.layouts import Layout
from kvlab.problems.reading import read_sets
from kvlab.report.progress import progress_bar


@dataclass(frozen=True)
class Tasks:
    """What each point is tested on besides the text."""

    recall: str | None
    problems: str | Path | None
    samples: int
    max_new_tokens: int
    seed: int
    extrapolate: bool
    encoding: str

    def check(self, model: Decoder, context: int) -> None:
        """Refuses a wrong task or file before the first slow step."""
        if self.recall is not None:
            check_task(self.recall)
        if self.recall in ruler.TASKS:
            try:
                make_prompt(model, self.recall, context, 0, seed=0, raw=False, haystack=None)
            except KvlabError as error:
                message = str(error).replace("longer --lengths", "a longer --context")
                raise KvlabError(message) from None
        if self.problems is not None:
            layout = Layout(encoding=self.encoding)
            read_sets([self.problems], "test", self.samples, self.seed, None, layout)


@dataclass(frozen=True)
class Bench:
    """Measures setups against the original `model`, unless `folder` has the measurement."""

    model: Decoder
    text: ScoredText
    context: int
    batch_size: int
    speed: bool
    tasks: Tasks
    folder: FrontierFolder
    progress: bool

    def on_text(self, setup: Setup, label: str) -> Measurement:
        """Returns each window's summed loss and KL, the cache's bytes, and any speed."""
        hardware = files.digest([jax.devices()[0].device_kind, jax.device_count(), self.batch_size])
        keys = [setup.key, f"{setup.key} speed {hardware}"] if self.speed else [setup.key]
        if not all(key in self.folder.measurements for key in keys):
            self.folder.store(dict(zip(keys, self._score(setup, label), strict=False)))
        return {name: x for key in keys for name, x in self.folder.measurements[key].items()}

    def on_tasks(self, setup: Setup) -> Measurement:
        """Returns the scores on the recall task and the problems, if there are any."""
        found: Measurement = {}
        if task := self.tasks.recall:
            key = f"{setup.key} {task} {self.tasks.samples} tokens {TOKENIZATION_VERSION}"
            if key not in self.folder.measurements:
                self.folder.store({key: self._recall(setup, task)})
            found |= self.folder.measurements[key]
        return found | (self._solve(setup, self.tasks.problems) if self.tasks.problems else {})

    @functools.cached_property
    def _batches(self) -> list[tuple[np.ndarray, np.ndarray, Reference]]:
        shards = batch_shards(mesh_of(self.model))
        batches = window_batches(self.text.windows, self.context, self.batch_size, shards)
        return [(*batch, reference_of(self.model, *batch)) for batch in batches]

    def _score(self, setup: Setup, label: str) -> tuple[Measurement, Measurement]:
        """Returns the sums and the timing, for which the largest batch is always decoded."""
        scores: list[WindowScores] = []
        timing, total = {}, sum(len(x) - 1 for x in self.text.windows)
        with progress_bar(label, total, self.progress) as show:
            show(0)
            largest = max(self._batches, key=lambda batch: batch[1].sum())
            for batch in self._batches:
                rows, lengths, reference = batch
                score = functools.partial(score_windows, setup.engine, rows, reference=reference)
                if self.speed and batch is largest:
                    score(np.minimum(lengths, 2), decode=True)  # compiles it
                    start = time.perf_counter()
                    scores.append(score(lengths, decode=True))
                    timing["tokens_per_s"] = sum(scores[-1].tokens) / (time.perf_counter() - start)
                else:
                    scores.append(score(lengths))
                show(sum(sum(x.tokens) for x in scores))
        sums = {name: [n for x in scores for n in getattr(x, name)] for name in ("loss", "kl")}
        if not np.isfinite(list(sums.values())).all():
            raise KvlabError("The loss is not finite. Check the weights, or try --dtype float32.")
        return sums | {"cache_bytes": max(x.usage.cache_bytes for x in scores)}, timing

    def _recall(self, setup: Setup, task: str) -> Measurement:
        agnostic = task in ruler.TASKS and setup.engine.spec.policy is not None
        options: dict[str, Any] = self._options(setup) | {"samples": self.tasks.samples}
        result = recall(setup.engine.model, task, self.context, query_agnostic=agnostic, **options)
        accuracy = result.accuracy[self.context]
        return {"recall": accuracy, "recall_interval": wilson_interval([accuracy], result.samples)}

    def _solve(self, setup: Setup, problems: str | Path) -> Measurement:
        """Returns the accuracy on the problems. `reasoning` stores its answers, and so resumes."""
        (score,) = reasoning(
            setup.engine.model,
            problems,
            limit=self.tasks.samples,
            max_new_tokens=self.tasks.max_new_tokens,
            encoding=self.tasks.encoding,
            batch_size=self.batch_size,
            out=self.folder.path / "answers" / f"{setup.key}-{self.tasks.max_new_tokens}",
            **self._options(setup),
        ).scores
        return {"accuracy": score.accuracy, "accuracy_interval": score.interval}

    def _options(self, setup: Setup) -> dict[str, Any]:
        """Returns the arguments that `recall` and `reasoning` share."""
        spec, tasks = setup.engine.spec, self.tasks
        shared = {"policy": spec.policy, "cache_dtype": spec.cache_dtype, "progress": self.progress}
        return shared | {"extrapolate": tasks.extrapolate, "seed": tasks.seed}
