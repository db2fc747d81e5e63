"""The results of `reasoning`, with their confidence intervals and table rows."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvlab.report import display

HEADINGS = ("Data", "Policy", "Budget", "Pass@1", "95% interval", "Rows", "Peak cache", "Tok/s")
BYTE_HEADINGS = ("Data", "Policy", "Budget", "cache_bytes", "peak_cache_bytes")
PAIRED_HEADINGS = (
    "Data",
    "Policy",
    "Budget",
    "Points against the first policy",
    "Paired 95% interval",
)
_QUANTILE_95 = 1.959964


@dataclass(frozen=True)
class Score:
    """The accuracy and decoding cost of one eviction policy and budget on one set of problems."""

    data: str
    policy: str
    budget: float | None
    accuracy: float  # pass@1: the mean over problems and samples
    interval: tuple[float, float]
    problems: int  # the number that were scored
    without_gold: int  # rows left unscored for lack of a gold answer
    unfinished: int = 0  # answers that ran out of tokens
    answers_evicted: int = 0  # answers that lost some of their own tokens to eviction
    peak_cache_tokens: int | None = None
    decode_tokens_per_s: float | None = None
    example: Any = field(default=None, repr=False)  # (the policy, its first answer)
    cache_bytes: int | None = None  # that the longest sequence needed at its peak
    peak_cache_bytes: int | None = None  # allocated for a whole batch
    policy_settings: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # the policy, with the settings that tell it from others in the sweep
    cache_dtype: str | None = None  # None: the model's own
    out_of_context: int = 0  # those of `unfinished` that reached the end of the model's context
    host_cache_bytes: int = 0  # of the longest sequence's full cache, if that was on the host
    by_problem: tuple[float, ...] = field(default=(), repr=False)  # each one's share right
    difference: float | None = None  # `accuracy` less the first policy's on the same problems
    difference_interval: tuple[float, float] | None = None  # 95%, paired by problem

    def against(self, other: "Score") -> "Score":
        """Returns this score with its paired difference from another on the same problems."""
        interval = paired_interval(self.by_problem, other.by_problem)
        difference = self.accuracy - other.accuracy
        return replace(self, difference=difference, difference_interval=interval)

    def row(self) -> tuple[str, ...]:
        """Returns the formatted table row, in the order of `HEADINGS`."""
        sizes = (self.budget, self.problems, self.peak_cache_tokens, self.decode_tokens_per_s)
        budget, *rest = ("" if x is None else f"{x:,.0f}" for x in sizes)
        budget = f"{self.budget:g}" if self.budget and self.budget < 1 else budget
        interval = "{:.1f}-{:.1f}".format(*(100 * x for x in self.interval))
        policy = (self.label or self.policy) + (f"+{self.cache_dtype}" if self.cache_dtype else "")
        return (self.data, policy, budget, f"{self.accuracy:.1%}", interval, *rest)


def byte_row(score: Score) -> tuple[str, ...]:
    """Returns a score's KV cache sizes as a table row, in the order of `BYTE_HEADINGS`."""
    sizes = (score.cache_bytes, score.peak_cache_bytes)
    return (*score.row()[:3], *("" if x is None else f"{x:,}" for x in sizes))


@dataclass(frozen=True)
class Reasoning:
    """The result of `reasoning`: a score for each set of problems and each policy."""

    accuracy: float  # of the first of `scores`
    problems: int
    scores: list[Score]
    report: Path | None
    experts: Any = None  # with `expert_slots`: the `Traffic` of all the answers

    def _repr_html_(self) -> str:
        if self.report:
            return display.framed(self.report)
        return display.table((score.row() for score in self.scores), HEADINGS)

    def paired_rows(self) -> list[tuple[str, ...]]:
        """Returns each policy's difference from the first, in the order of `PAIRED_HEADINGS`."""
        return [
            (
                *score.row()[:3],
                f"{100 * score.difference:+.1f}",
                "{:+.1f} to {:+.1f}".format(*(100 * x for x in score.difference_interval)),
            )
            for score in self.scores
            if score.difference is not None and score.difference_interval
        ]

    def notes(self) -> list[str]:
        """Returns warnings about unscored rows, and about truncated or partly evicted answers."""
        counts = {
            "without_gold": "rows have no gold answer, and were not scored",
            "unfinished": "answers ran out of tokens",
            "out_of_context": "of those stopped at the end of the model's context",
            "answers_evicted": "answers were too long to keep within the budget",
        }
        return [
            f"{score.data}, {score.label or score.policy} {score.budget or ''}".strip()
            + f": {count} {meaning}."
            for score in self.scores
            for name, meaning in counts.items()
            if (count := getattr(score, name))
        ]


def wilson_interval(
    correct: Sequence[float], problems: float, quantile: float = _QUANTILE_95
) -> tuple[float, float]:
    """Returns the 95% Wilson score interval of the accuracy.

    All samples of one problem count as one observation, which makes the interval conservative.
    """
    mean, spread = sum(correct) / len(correct), quantile**2 / problems
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    low, high = ((mean + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def paired_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Returns the 95% interval of the mean of `first - second`, each a share right by problem.

    This is Bonett and Price's adjusted Wald interval. It adds one problem that only each side
    solves, so that a few problems without a disagreement do not give a width of 0.
    """
    differences = [x - y for x, y in zip(first, second, strict=True)] + [1.0, -1.0]
    mean = statistics.fmean(differences)
    half = _QUANTILE_95 * statistics.pstdev(differences) / math.sqrt(len(differences))
    return max(mean - half, -1.0), min(mean + half, 1.0)
