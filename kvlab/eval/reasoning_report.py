"""Writes the results of a reasoning evaluation as an HTML page, with exports for a paper."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from kvlab.data.tokenizers import Tokenizer
from kvlab.eval.reasoning_results import HEADINGS, PAIRED_HEADINGS, Reasoning, Score
from kvlab.io import files
from kvlab.report import plots
from kvlab.report.exports import write_exports
from kvlab.report.provenance import Provenance, shareable
from kvlab.retention.budgets import is_share

_LEGEND: dict[str, Any] = {"frameon": False, "loc": "center left", "bbox_to_anchor": (1, 0.5)}


def write_report(result: Reasoning, tokenizer: Tokenizer, provenance: Provenance) -> None:
    """Writes accuracy by budget, peak KV cache lengths and kept tokens to `result.report`."""
    assert result.report is not None
    sets = {x.data: [y for y in result.scores if y.data == x.data] for x in result.scores}
    parts = [(name, part) for name, scores in sets.items() for part in _by_budget_unit(scores)]
    accuracy = {f"accuracy-{n}": _accuracy_figure(*x) for n, x in enumerate(parts, start=1)}
    peaks = _peak_cache_figure(sets)
    page = plots.page(
        "reasoning.html",
        result=result,
        headings=HEADINGS,
        paired_headings=PAIRED_HEADINGS,
        provenance=provenance,
        accuracy=[*map(plots.svg, accuracy.values())],
        peaks=plots.svg(peaks),
        diagram=[
            (_label(x), list(token_retention(x, tokenizer))) for x in next(iter(sets.values()))
        ],
    )
    files.write_text(result.report, page)
    for stale in files.entries(result.report.parent):
        if re.fullmatch(r"accuracy-\d+\.pdf", stale.name) and stale.stem not in accuracy:
            with files.writing(stale):
                stale.unlink()
    table = [HEADINGS, *(score.row() for score in result.scores)]
    records, figures = [*map(_record, result.scores)], accuracy | {"peak_cache": peaks}
    write_exports(result.report.parent, provenance, records, table, figures)


def _record(score: Score) -> dict[str, Any]:
    nested = ("example", "interval", "by_problem", "difference_interval")
    record = {key: x for key, x in vars(score).items() if key not in nested}
    record["low_95"], record["high_95"] = score.interval
    paired = score.difference_interval or (None, None)
    record["difference_low_95"], record["difference_high_95"] = paired
    return {"problem_set": record.pop("data"), **record}


def _label(score: Score) -> str:
    return f"{score.label}, {score.budget:,}" if score.budget else score.label


def _by_budget_unit(scores: list[Score]) -> list[list[Score]]:
    """Separates budgets in tokens from shares, which need their own axis. Both keep `full`."""
    units = sorted({is_share(x.budget) for x in scores if x.budget}) or [False]
    return [[x for x in scores if not x.budget or is_share(x.budget) == unit] for unit in units]


def _colours(scores: list[Score]) -> dict[str, Any]:
    """Returns each label's colour: its policy's own, or if that has several labels, a new one."""
    policies = {score.label: score.policy for score in scores}
    spare = itertools.cycle(colormaps["tab20b"](np.arange(20) * 9 % 20))
    return {x: plots.colour(x) if x == name else next(spare) for x, name in policies.items()}


def _accuracy_figure(name: str, scores: list[Score]) -> Figure:
    figure, (ax,) = plots.panels(1, width=8)
    for label, colour in _colours(scores).items():
        points = sorted((x for x in scores if x.label == label), key=lambda x: x.budget or 0)
        accuracy, low, high = 100 * np.array([(x.accuracy, *x.interval) for x in points]).T
        style = {"color": colour, "label": shareable(label)}
        if label == "full":
            ax.axhline(accuracy[0], ls="--", **style)
            ax.axhspan(low[0], high[0], color=colour, alpha=0.1, lw=0)
        else:
            budgets, errors = [x.budget for x in points], np.abs([low, high] - accuracy)
            ax.errorbar(budgets, accuracy, errors, marker="o", capsize=3, clip_on=False, **style)
    unit = "share of the prompt" if any(is_share(x.budget) for x in scores) else "tokens"
    ax.set(xlabel=f"Budget ({unit})", ylabel="Accuracy (%)", ylim=(-3, 103))
    ax.set_title(shareable(name), parse_math=False)
    ax.legend(**_LEGEND)
    return figure


def _peak_cache_figure(sets: dict[str, list[Score]]) -> Figure:
    figure, (ax,) = plots.panels(1, width=8)
    for index, scores in enumerate(sets.values()):
        width, colours = 0.8 / len(scores), _colours(scores)
        centres = index - 0.4 + (np.arange(len(scores)) + 0.5) * width
        heights = [x.peak_cache_tokens for x in scores]
        bars = ax.bar(centres, heights, 0.9 * width, color=[colours[x.label] for x in scores])
        budgets = [f"{x.budget:,}" if x.budget else "full" for x in scores]
        ax.bar_label(bars, budgets, padding=2, fontsize=8, rotation=90 * (len(scores) > 12))
        if index == 0:
            handles = {shareable(score.label): bar for score, bar in zip(scores, bars, strict=True)}
            ax.legend(handles.values(), handles, **_LEGEND)
    ax.set_xticks(range(len(sets)), shareable(list(sets)), parse_math=False)
    ax.set(ylabel="Peak cache length (tokens)", xlabel="Data set, with the budget above each bar")
    ax.margins(y=0.12)
    return figure


def token_retention(score: Score, tokenizer: Tokenizer) -> Iterator[tuple[str, str, float]]:
    """Yields (text, status, share) for each token of the first problem that entered the KV cache.

    The status is "evicted", or says why the token is still cached when the answer ends. The share
    is the fraction of layers and KV heads that still hold the token.
    """
    policy, answer = score.example
    prompt, fed = answer["prompt_tokens"], answer["prompt_tokens"] + answer["tokens"][:-1]
    _, first, window = policy.limits(len(prompt)) if policy else (0, 0, len(fed))
    shares = answer["kept_share"] or [1] * len(fed)
    for index, (token, share) in enumerate(zip(fed, shares, strict=False)):
        reason = "chosen"
        if not share:
            reason = "evicted"
        elif index < first:
            reason = "question" if policy.protects_prompt and index < len(prompt) else "sink"
        elif index >= len(fed) - window or score.policy == "streaming":
            reason = "recent" if policy else "all"
        yield tokenizer.token_text(token), reason, share
