"""Says which of a frontier's points to use at each size. Answers count first, and then KL."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvlab.eval.frontier.results import Point, t_quantile, with_interval
from kvlab.eval.windows import mean_per_token

_ENOUGH_ANSWERS = 0.8  # a method that keeps a smaller share is not recommended
_FEW_ANSWERS = 20
NO_ANSWERS = (
    "The full cache answered no question rightly, or none was asked, so this advice rests on KL "
    "alone, which hardly shows lost facts."
)


def with_frontier_marked(points: Sequence[Point]) -> list[Point]:
    """Marks the points that no other equals or beats in every respect."""

    def costs(x: Point) -> np.ndarray:
        return np.array([x.cache_bytes, x.host_cache_bytes > 0, x.kl, -(x.answers_kept or 0)])

    def is_beaten(x: Point) -> bool:
        return any((costs(y) <= costs(x)).all() and (costs(y) < costs(x)).any() for y in points)

    return [replace(x, on_frontier=not is_beaten(x)) for x in points]


def advice(points: Sequence[Point], ratios: Sequence[float], tokens: Sequence[int]) -> list[str]:
    """Returns a line for each ratio. Methods that keep a copy on the host are ranked apart."""
    lines = []
    for ratio in sorted(ratios):
        small = [x for x in points if x.ratio >= ratio]
        alone, copied = ([x for x in small if bool(x.host_cache_bytes) == y] for y in (False, True))
        if not alone:
            line = (
                f"No method reached {ratio:g}×" + " with nothing on the host" * bool(copied) + "."
            )
        elif _keeps_answers(alone):
            line = f"For {ratio:g}× or more, use {_ranked(alone, tokens)}"
        else:
            line = f"At {ratio:g}×, no method keeps the answers"
            line += " with nothing on the host" * bool(copied)
            line += f". The best is {_ranked(alone, tokens)}"
        if copied:
            verdict = "use" if _keeps_answers(copied) else "none keeps the answers. The best is"
            line += f" With the full cache on the host, {verdict} {_ranked(copied, tokens)}"
        lines.append(line)
    if any(x.answers_kept is None for x in points):
        lines.append(NO_ANSWERS)
    elif points and (count := len(points[0].kept)) < _FEW_ANSWERS:
        lines.append(f"These shares are of only {count} answers. Raise --questions.")
    if any(x.method.startswith("kvzip") or "+kvzip" in x.method for x in points):
        lines.append("kvzip rates only prompts. KL is of decoding, where it is a sliding window.")
    return lines


def _keeps_answers(points: Sequence[Point]) -> bool:
    return any(x.answers_kept is None or x.answers_kept >= _ENOUGH_ANSWERS for x in points)


def _ranked(points: Sequence[Point], tokens: Sequence[int]) -> str:
    """Describes the best point, and names those within the noise of it."""
    best, *rest = sorted(points, key=lambda x: (-(x.answers_kept or 0), x.kl))
    text = best.method + (f" with a budget of {best.budget:,}" if best.budget else "") + ": "
    if best.answers_kept is not None:
        share = with_interval(best.answers_kept, best.answers_kept_interval, ".0%")
        text += f"it keeps {share} of the answers, with "
    text += f"KL {best.kl:.2g}."

    def is_tied(x: Point) -> bool:
        if best.answers_kept is None:
            return not _has_higher_kl(x, best, tokens)
        # McNemar's test, on the questions that only one of them answers.
        gaps = np.subtract(best.kept, x.kept, dtype=int)
        return bool(gaps.sum() <= 1.96 * math.sqrt(np.abs(gaps).sum()))

    if tied := {x.method: None for x in rest if x.method != best.method and is_tied(x)}:
        text += f" Within the noise of it: {', '.join(tied)}."
    closest = min(points, key=lambda x: x.kl)
    if closest.method != best.method and _has_higher_kl(best, closest, tokens):
        text += f" {closest.method} has a lower KL, {closest.kl:.2g}."
    return text


def _has_higher_kl(x: Point, other: Point, tokens: Sequence[int]) -> bool:
    """Compares them window by window, which is sharper than by their own intervals."""
    gap, error = mean_per_token(np.subtract(x.window_kl, other.window_kl).tolist(), tokens)
    return error is not None and gap > t_quantile(len(tokens)) * error
