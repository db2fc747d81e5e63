"""Measures a setup's quality, answers and speed on the text, and its accuracy on any tasks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kvlab.data import ruler
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.errors import KvlabError
from kvlab.eval.facts import Document
from kvlab.eval.frontier.answers import right_answers
from kvlab.eval.frontier.folder import FrontierFolder, Measurement
from kvlab.eval.frontier.results import Interval, share_interval
from kvlab.eval.frontier.solving import Setup
from kvlab.eval.frontier.texts import ScoredText
from kvlab.eval.reasoning import reasoning
from kvlab.eval.recall import check_task, recall
from kvlab.eval.recall_prompts import make_prompt
from kvlab.eval.windows import WindowScores, reference_of, score_windows, window_batches
from kvlab.inference.generation import continue_prompts
from kvlab.inference.requests import CacheUsage
from kvlab.inference.sampling import Sampling
from kvlab.inference.scoring import Reference
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.parallel.mesh import mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.problems.layouts import Layout
from kvlab.problems.reading import read_sets
from kvlab.report.progress import progress_bar

_TIMED = 17  # tokens, of which the first comes from the prefill
_GREEDY = Sampling(temperature=0, ignore_eos=True)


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
    documents: list[Document]  # made from that text
    context: int
    batch_size: int
    speed: bool
    tasks: Tasks
    folder: FrontierFolder
    progress: bool

    def on_text(self, setup: Setup, label: str) -> Measurement:
        """Returns each window's summed loss and KL, KL's tail, the cache's bytes, and any speed."""
        stored = self.folder.measurements.get(setup.key, {})
        if "kl_p99" not in stored:  # an earlier release did not store it; its other figures stay
            self.folder.store({setup.key: self._score(setup, label) | stored})
        hardware = files.digest([jax.devices()[0].device_kind, jax.device_count(), self.batch_size])
        timing = self.speed and self._once(f"{setup.key} steps {hardware}", self._time, setup)
        return self.folder.measurements[setup.key] | (timing or {})

    def on_questions(self, setup: Setup, label: str) -> list[bool]:
        """Returns whether each question on the documents is answered rightly."""
        if not self.documents:
            return []
        asked = files.digest([x.tokens.tolist() for x in self.documents], 16)
        return self._once(f"{setup.key} facts {asked}", self._ask, setup, label)["right"]

    def on_tasks(self, setup: Setup) -> Measurement:
        """Returns the scores on the recall task and the problems, if there are any."""
        found: Measurement = {}
        if task := self.tasks.recall:
            key = f"{setup.key} {task} {self.tasks.samples} tokens {TOKENIZATION_VERSION}"
            share = self._once(key, self._recall, setup, task)["recall"]
            found = {"recall": share, "recall_interval": _interval(share, self.tasks.samples)}
        return found | (self._solve(setup, self.tasks.problems) if self.tasks.problems else {})

    def _once(self, key: str, measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
        if key not in self.folder.measurements:
            self.folder.store({key: measure(*arguments)})
        return self.folder.measurements[key]

    @functools.cached_property
    def _batches(self) -> list[tuple[np.ndarray, np.ndarray, Reference]]:
        shards = batch_shards(mesh_of(self.model))
        batches = window_batches(self.text.windows, self.context, self.batch_size, shards)
        return [(*batch, reference_of(self.model, *batch)) for batch in batches]

    def _score(self, setup: Setup, label: str) -> Measurement:
        scores: list[WindowScores] = []
        with progress_bar(label, sum(len(x) - 1 for x in self.text.windows), self.progress) as show:
            show(0)
            for batch in self._batches:
                scores.append(score_windows(setup.engine, *batch))
                show(sum(sum(x.tokens) for x in scores))
        sums = {name: [n for x in scores for n in getattr(x, name)] for name in ("loss", "kl")}
        if not np.isfinite(list(sums.values())).all():
            raise KvlabError("The loss is not finite. Check the weights, or try --dtype float32.")
        usage = CacheUsage.peak(x.usage for x in scores)
        return sums | {
            "kl_p99": float(np.quantile(np.concatenate([x.token_kl for x in scores]), 0.99)),
            "cache_bytes": usage.cache_bytes,
            "host_cache_bytes": usage.host_cache_bytes,
        }

    def _time(self, setup: Setup) -> Measurement:
        """Decodes the last tokens of a batch of windows. They are equal, so one is prefilled."""
        rows, steps = min(len(self.text.windows), self.batch_size), min(_TIMED, self.context // 2)
        prompts = [self.text.windows[0][:-steps]] * rows
        found = continue_prompts(setup.engine, prompts, _GREEDY, steps)
        return {"tokens_per_s": found.decode_tokens_per_s}

    def _ask(self, setup: Setup, label: str) -> Measurement:
        right, total = [], sum(len(x.questions) for x in self.documents)
        with progress_bar(f"{label}: questions", total, self.progress) as show:
            for is_right in right_answers(setup.engine, self.documents, self.batch_size):
                right.append(is_right)
                show(len(right))
        return {"right": right}

    def _recall(self, setup: Setup, task: str) -> Measurement:
        agnostic = task in ruler.TASKS and setup.engine.spec.policy is not None
        options: dict[str, Any] = self._options(setup) | {"samples": self.tasks.samples}
        result = recall(setup.engine.model, task, self.context, query_agnostic=agnostic, **options)
        return {"recall": result.accuracy[self.context]}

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
        return {
            "accuracy": score.accuracy,
            "accuracy_interval": _interval(score.accuracy, score.problems),
        }

    def _options(self, setup: Setup) -> dict[str, Any]:
        """Returns the arguments that `recall` and `reasoning` share."""
        spec, tasks = setup.engine.spec, self.tasks
        shared = {"policy": spec.policy, "cache_dtype": spec.cache_dtype, "progress": self.progress}
        return shared | {"extrapolate": tasks.extrapolate, "seed": tasks.seed}


def _interval(share: float, samples: int) -> Interval | None:
    """Returns the interval of a mean over samples, each of which counts as one trial."""
    return share_interval([share] * samples, [1] * samples)
