"""The results of `frontier`: its points, their intervals, and their table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

from kvlab.eval.facts import KINDS, Document
from kvlab.eval.reasoning_results import wilson_interval
from kvlab.eval.windows import mean_per_token
from kvlab.report import display

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Point:
    """One method at one size. Intervals are 95%, and None with only one window."""

    method: str
    ratio: float  # the full bf16 cache's bytes over `cache_bytes`
    cache_bytes: int
    shared_bytes: int = 0  # that all sequences share, such as a scorer's weights
    host_cache_bytes: int = 0
    total_ratio: float  # for one sequence, with those two counted as well
    # The share of the full cache's right answers that it gets right too; None if there are none.
    answers_kept: float | None = None
    answers_kept_interval: Interval | None = None
    answers_kept_by_kind: dict[str, float] = field(default_factory=dict)
    kl: float  # from the original model with a full, exact cache, in nats per token
    kl_p99: float  # the 99th percentile over the tokens
    perplexity: float
    flags: list[str]  # of `kvlab eval perplexity`, which repeat the point
    target_ratio: float | None  # that it was solved for; None for a method of one size
    budget: float | None
    kl_standard_error: float | None
    kl_interval: Interval | None
    perplexity_interval: Interval | None
    kl_by_text: dict[str, float]
    on_frontier: bool = False  # whether no other point is as good in bytes, answers and KL
    tokens_per_s: float | None = None  # of decoding at the end of a window
    recall: float | None = None
    recall_interval: Interval | None = None
    accuracy: float | None = None  # on the problems
    accuracy_interval: Interval | None = None
    window_kl: list[float] = field(repr=False)  # each window's sum
    # Whether each of those answers was kept.
    kept: list[bool] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Skipped:
    """A method that does not suit the model, or cannot reach a ratio."""

    method: str
    target_ratio: float | None
    reason: str

    def __str__(self) -> str:
        at = f" at {self.target_ratio:g}×" if self.target_ratio else ""
        return f"{self.method}{at}: {self.reason}"


@dataclass(frozen=True)
class Frontier:
    """The result of `frontier`: every method's points, and which to use at each ratio."""

    full_cache_bytes: int  # of a window, in bfloat16
    full: Point  # the original model with its full cache, in the dtype that it ran in
    points: list[Point]
    skipped: list[Skipped]
    advice: list[str]
    tokens: int  # that were scored
    context: int
    report: Path
    baseline: list[Point]  # a plain sliding window, at up to three of the ratios
    questions: int  # that were asked
    answers: int  # that the full cache got right
    long_answers: int  # those of them with 8 tokens or more

    def _repr_html_(self) -> str:
        return display.framed(self.report)

    def table(self) -> list[list[str]]:
        """Returns the headings, and then a formatted row for each point from the largest down."""
        points = [self.full, *sorted(self.points + self.baseline, key=lambda x: (x.ratio, x.kl))]
        rows = [self._cells(point) for point in points]
        headings = [name for name in rows[0] if any(row[name] for row in rows)]
        return [headings, *([row[name] for name in headings] for row in rows)]

    def _cells(self, x: Point) -> dict[str, str]:
        speed, full_speed = x.tokens_per_s, self.full.tokens_per_s
        interval = None if x is self.full else x.answers_kept_interval
        return {
            "Method": x.method + " *" * x.on_frontier,
            "Ratio": f"{x.ratio:.1f}",
            "All counted": f"{x.total_ratio:.1f}",
            "Bytes": f"{x.cache_bytes:,}",
            "On host": f"{x.host_cache_bytes:,}" if x.host_cache_bytes else "",
            "Budget": f"{x.budget:,}" if x.budget else "",
            "Answers kept": with_interval(x.answers_kept, interval, ".0%"),
            "KL": "0" if x is self.full else with_interval(x.kl, x.kl_interval, ".2g"),
            "KL p99": "0" if x is self.full else f"{x.kl_p99:.2g}",
            "Perplexity": with_interval(x.perplexity, x.perplexity_interval, ".2f"),
            "Recall": with_interval(x.recall, x.recall_interval, ".0%"),
            "Pass@1": with_interval(x.accuracy, x.accuracy_interval, ".0%"),
            "Speed": f"{speed / full_speed:.2f}×" if speed and full_speed else "",
        }


def with_interval(value: float | None, interval: Interval | None, spec: str) -> str:
    ends = f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else ""
    return "" if value is None else f"{value:{spec}}{ends}"


def quality(
    loss: list[float], kl: list[float], tokens: Sequence[int], kinds: Sequence[str]
) -> dict[str, Any]:
    """Returns a point's fields of KL and perplexity, from each window's sums."""

    def interval(mean: float, log_error: float) -> Interval:
        factor = math.exp(min(t_quantile(len(tokens)) * log_error, 100))
        return mean / factor, mean * factor

    def kl_of(kind: str) -> float:
        own = [(x, n) for x, n, y in zip(kl, tokens, kinds, strict=True) if y == kind]
        return math.fsum(x for x, _ in own) / sum(n for _, n in own)

    (nats, nats_error), (mean, error) = mean_per_token(loss, tokens), mean_per_token(kl, tokens)
    return {
        "kl": mean,
        "kl_standard_error": error,
        # On a log scale, since KL is positive and skewed.
        "kl_interval": interval(mean, error / mean) if error is not None and mean > 0 else None,
        "perplexity": math.exp(nats),
        "perplexity_interval": None if nats_error is None else interval(math.exp(nats), nats_error),
        "kl_by_text": {kind: kl_of(kind) for kind in sorted(set(kinds))},
        "window_kl": kl,
    }


def t_quantile(units: int) -> float:
    """Returns the half-width of a 95% interval in standard errors, by Student's t."""
    return float(stdtrit(units - 1, 0.975))


def answers(
    right: Sequence[bool], full: Sequence[bool], documents: Sequence[Document]
) -> dict[str, Any]:
    """Returns a point's fields of answers, from which it and the full cache got right."""
    if not any(full):
        return {}
    wanted = np.reshape(full, (len(documents), -1))
    kept = np.reshape(right, wanted.shape) & wanted
    kinds = np.array([[x.fact.kind for x in document.questions] for document in documents])
    windows = [x.window for x in documents]  # documents that share one are not independent
    by_window = (np.bincount(windows, x.sum(axis=1)) for x in (kept, wanted))
    return {
        "answers_kept": float(kept.sum() / wanted.sum()),
        "answers_kept_interval": share_interval(*by_window),
        "answers_kept_by_kind": {
            x: float(kept[wanted & (kinds == x)].mean()) for x in KINDS if x in kinds[wanted]
        },
        "kept": kept[wanted].tolist(),
    }


def share_interval(successes: Any, trials: Any) -> Interval | None:
    """Returns a share's 95% interval, from counts in independent units such as windows.

    It is Wilson's with Student's t. If the units differ by more than chance, the trials count as
    fewer (Korn and Graubard, 1998).
    """
    successes, trials = (np.asarray(x)[np.asarray(trials) > 0] for x in (successes, trials))
    if len(trials) < 2:
        return None
    share, error = mean_per_token(successes.tolist(), trials.tolist())
    count = min(trials.sum(), share * (1 - share) / error**2 if error else math.inf)
    return wilson_interval([share], float(count), t_quantile(len(trials)))
