"""The results of `frontier`: its points, which of them are best, and their table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

from kvlab.eval.windows import mean_per_token
from kvlab.report import display

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Point:
    """One method at one size. Intervals are 95%, over the windows, and None with only one."""

    method: str
    ratio: float  # the full bf16 cache's bytes over `cache_bytes`
    cache_bytes: int
    kl: float  # from the original model with a full, exact cache, in nats per token
    perplexity: float
    flags: list[str]  # of `kvlab eval perplexity`, which repeat the point
    target_ratio: float | None  # that it was solved for; None for a method of one size
    budget: float | None
    kl_standard_error: float | None
    kl_interval: Interval | None
    perplexity_interval: Interval | None
    kl_by_text: dict[str, float]
    on_frontier: bool = False  # whether no other point has both as few bytes and as low a KL
    tokens_per_s: float | None = None  # of decoding given tokens, with their scoring
    recall: float | None = None
    recall_interval: Interval | None = None
    accuracy: float | None = None  # on the problems
    accuracy_interval: Interval | None = None
    window_kl: list[float] = field(repr=False)  # each window's sum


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

    def _repr_html_(self) -> str:
        return display.framed(self.report)

    def table(self) -> list[list[str]]:
        """Returns the headings, and then a formatted row for each point from the largest down."""
        points = [self.full, *sorted(self.points, key=lambda x: (x.ratio, x.kl))]
        rows = [self._cells(point) for point in points]
        headings = [name for name in rows[0] if any(row[name] for row in rows)]
        return [headings, *([row[name] for name in headings] for row in rows)]

    def _cells(self, x: Point) -> dict[str, str]:
        speed, full_speed = x.tokens_per_s, self.full.tokens_per_s
        return {
            "Method": x.method + " *" * x.on_frontier,
            "Ratio": f"{x.ratio:.1f}",
            "Bytes": f"{x.cache_bytes:,}",
            "Budget": f"{x.budget:,}" if x.budget else "",
            "KL": "0" if x is self.full else _with_interval(x.kl, x.kl_interval, ".2g"),
            "Perplexity": _with_interval(x.perplexity, x.perplexity_interval, ".2f"),
            "Recall": _with_interval(x.recall, x.recall_interval, ".0%"),
            "Pass@1": _with_interval(x.accuracy, x.accuracy_interval, ".0%"),
            "Speed": f"{speed / full_speed:.2f}×" if speed and full_speed else "",
        }


def _with_interval(value: float | None, interval: Interval | None, spec: str) -> str:
    ends = f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else ""
    return "" if value is None else f"{value:{spec}}{ends}"


def quality(
    loss: list[float], kl: list[float], tokens: Sequence[int], kinds: Sequence[str]
) -> dict[str, Any]:
    """Returns a point's fields of KL and perplexity, from each window's sums."""

    def interval(mean: float, log_error: float) -> Interval:
        factor = math.exp(min(_quantile(len(tokens)) * log_error, 100))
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


def _quantile(windows: int) -> float:
    """Returns the half-width of a 95% interval in standard errors, by Student's t."""
    return float(stdtrit(windows - 1, 0.975))


def with_frontier_marked(points: Sequence[Point]) -> list[Point]:
    def is_beaten(x: Point) -> bool:
        rivals = (y for y in points if (y.cache_bytes, y.kl) != (x.cache_bytes, x.kl))
        return any(y.cache_bytes <= x.cache_bytes and y.kl <= x.kl for y in rivals)

    return [replace(x, on_frontier=not is_beaten(x)) for x in points]


def advice(points: Sequence[Point], ratios: Sequence[float], tokens: Sequence[int]) -> list[str]:
    """Names the method with the lowest KL at each ratio, and those within noise of it."""

    def is_tied(x: Point, best: Point) -> bool:
        gaps = [a - b for a, b in zip(x.window_kl, best.window_kl, strict=True)]
        gap, error = mean_per_token(gaps, tokens)
        return error is None or gap <= _quantile(len(tokens)) * error

    lines = []
    for ratio in sorted(ratios):
        if not (small := sorted((x for x in points if x.ratio >= ratio), key=lambda x: x.kl)):
            lines.append(f"No method reached {ratio:g}×.")
            continue
        best = small[0]
        tied = {x.method: None for x in small if x.method != best.method and is_tied(x, best)}
        budget = f" with a budget of {best.budget:,}" if best.budget else ""
        line = f"For {ratio:g}× or more, use {best.method}{budget}: KL {best.kl:.2g}."
        lines.append(line + f" Within the noise of it: {', '.join(tied)}." * bool(tied))
    return lines
