"""Draws which tokens each eviction policy holds in the KV cache when its answer ends."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kvlab.data.tokenizers import Tokenizer
from kvlab.eval.reasoning_report import token_retention
from kvlab.eval.reasoning_results import Score

REASONS = {
    "question": ("Prompt", "#dfa8c6"),
    "all": ("No eviction", "#bbbbbb"),
    "recent": ("Recent window", "#56b4e9"),
    "chosen": ("Kept by score (paler: in fewer heads)", "#009e73"),
    "evicted": ("Evicted", "#f4f4f4"),
}
DIGIT: dict[str, Any] = {"color": "black", "marker": ".", "markersize": 2.5, "linestyle": ""}


def draw(scores: Mapping[str, Score], tokenizer: Tokenizer) -> Figure:
    """Draws a row of tokens for each policy's own answer to the first problem."""
    figure = Figure(figsize=(11, 1.4 + 0.38 * len(scores)), layout="constrained")
    ax = figure.subplots()
    for row, score in enumerate(scores.values()):
        texts, reasons, shares = zip(*token_retention(score, tokenizer), strict=True)
        colours = [
            to_rgba(REASONS[reason][1], 0.1 + 0.9 * share if share else 1)
            for reason, share in zip(reasons, shares, strict=True)
        ]
        ax.bar(range(len(texts)), 0.7, 1, row - 0.35, color=colours, lw=0)
        digits = np.flatnonzero([x.strip().isdigit() for x in texts])
        ax.plot(digits, np.full(len(digits), row), **DIGIT)
        ax.text(len(texts) + 2, row, "right" if score.by_problem[0] else "wrong", va="center")
    ax.set_yticks(range(len(scores)), list(scores))
    ax.set(xlabel="Token position", ylim=(len(scores) - 0.4, -0.6), xlim=(-1, None))
    ax.set_title("Tokens in the KV cache when each policy's answer to one problem ends")
    ax.tick_params(left=False)
    ax.spines[["top", "right", "left"]].set_visible(False)
    handles = [Patch(fc=colour, ec="#999999", lw=0.5, label=x) for x, colour in REASONS.values()]
    digit = Line2D([], [], label="A digit", **DIGIT)
    figure.legend(handles=[*handles, digit], loc="outside lower center", ncols=6, frameon=False)
    return figure
