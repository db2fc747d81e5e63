"""Scores a setup on the text and on any tasks. Each measurement is stored as it is made."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kvlab.data import ruler
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.data.layouts import Layout
from kvlab.data.problems import read_sets
from kvlab.errors import KvlabError
from kvlab.eval.frontier.solving import Setup
from kvlab.eval.frontier.texts import ScoredText
from kvlab.eval.reasoning import reasoning
from kvlab.eval.reasoning_results import wilson_interval
from kvlab.eval.recall import check_task, recall
from kvlab.eval.recall_prompts import make_prompt
from kvlab.eval.window_scores import WindowScores, reference_of, score_windows
from kvlab.eval.windows import window_batches
from kvlab.inference.scoring import Reference
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.report.progress import progress_bar

Row = dict[str, Any]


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
                raise KvlabError(
                    str(error).replace("longer --lengths", "a longer --context")
                ) from None
        if self.problems is not None:
            layout = Layout(encoding=self.encoding)
            read_sets([self.problems], "test", self.samples, self.seed, None, layout)


@dataclass(frozen=True)
class Bench:
    """Measures setups against the original `model`, and reuses the measurements in `out`."""

    model: Decoder
    text: ScoredText
    context: int
    batch_size: int
    speed: bool
    tasks: Tasks
    out: Path
    progress: bool

    def has_scored(self, setup: Setup) -> bool:
        return setup.key in self._rows

    def measure(self, setup: Setup, label: str) -> Row:
        """Returns each window's sums, the cache's bytes, and any speed."""
        timed = [jax.devices()[0].device_kind, jax.device_count(), self.batch_size]
        timing_key = f"{setup.key} speed {files.digest(timed)}"
        if setup.key not in self._rows or (self.speed and timing_key not in self._rows):
            scores, timing = self._score(setup, label)
            self._store({setup.key: scores} | ({timing_key: timing} if self.speed else {}))
        return self._rows[setup.key] | (self._rows[timing_key] if self.speed else {})

    def test(self, setup: Setup) -> Row:
        """Returns the scores on the tasks, if there are any."""
        row: Row = {}
        if (tasks := self.tasks).recall:
            key = f"{setup.key} {tasks.recall} {tasks.samples} tokens {TOKENIZATION_VERSION}"
            row |= self._once(key, lambda: self._recall(setup))
        return row | (self._problems(setup) if tasks.problems else {})

    @functools.cached_property
    def _rows(self) -> dict[str, Row]:
        return {row.pop("key", ""): row for row in files.read_log(self.out / "points.jsonl")}

    def _store(self, rows: dict[str, Row]) -> None:
        self._rows.update(rows)
        files.write_log(self.out / "points.jsonl", ({"key": x} | y for x, y in self._rows.items()))

    def _once(self, key: str, measure: Callable[[], Row]) -> Row:
        if key not in self._rows:
            self._store({key: measure()})
        return self._rows[key]

    @functools.cached_property
    def _batches(self) -> list[tuple[np.ndarray, np.ndarray, Reference]]:
        shards = batch_shards(mesh_of(self.model))
        batches = window_batches(self.text.windows, self.context, self.batch_size, shards)
        return [(*batch, reference_of(self.model, *batch)) for batch in batches]

    def _score(self, setup: Setup, label: str) -> tuple[Row, Row]:
        """With `speed`, it times the largest batch, and decodes that even if one pass would do."""
        empty = setup.model.init_cache(1, 1, policy=setup.policy, cache_dtype=setup.cache_dtype)
        scores: list[WindowScores] = []
        timing, total = {}, sum(len(x) - 1 for x in self.text.windows)
        with progress_bar(label, total, self.progress) as show:
            show(0)
            largest = max(self._batches, key=lambda batch: batch[1].sum())
            for batch in self._batches:
                rows, lengths, reference = batch
                score = functools.partial(
                    score_windows, setup.model, rows, empty=empty, experts=None, reference=reference
                )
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

    def _recall(self, setup: Setup) -> Row:
        task = self.tasks.recall
        assert task is not None
        result = recall(
            setup.model,
            task,
            self.context,
            policy=setup.policy,
            cache_dtype=setup.cache_dtype,
            query_agnostic=task in ruler.TASKS and setup.policy is not None,
            samples=self.tasks.samples,
            extrapolate=self.tasks.extrapolate,
            seed=self.tasks.seed,
            progress=self.progress,
        )
        accuracy = result.accuracy[self.context]
        return {"recall": accuracy, "recall_interval": wilson_interval([accuracy], result.samples)}

    def _problems(self, setup: Setup) -> Row:
        """`reasoning` stores its own answers, and so resumes by itself."""
        tasks = self.tasks
        assert tasks.problems is not None
        (score,) = reasoning(
            setup.model,
            tasks.problems,
            policy=setup.policy,
            cache_dtype=setup.cache_dtype,
            limit=tasks.samples,
            max_new_tokens=tasks.max_new_tokens,
            encoding=tasks.encoding,
            extrapolate=tasks.extrapolate,
            seed=tasks.seed,
            batch_size=self.batch_size,
            out=self.out / "answers" / f"{setup.key}-{tasks.max_new_tokens}",
            progress=self.progress,
        ).scores
        return {"accuracy": score.accuracy, "accuracy_interval": score.interval}
