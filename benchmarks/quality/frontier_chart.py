"""Draws the results.csv of `kvlab frontier` for a reader who does not know the methods' names.

python -m benchmarks.quality.frontier_chart runs/frontier/results.csv --out frontier.png
"""

import csv
from pathlib import Path
from typing import Any

from matplotlib.ticker import NullLocator, PercentFormatter

from benchmarks.common.flags import Parser
from kvlab.report import plots

LABELS = {
    "learned+lean4": "Learned scorer, 4-bit cache",
    "kvzip+lean4": "KVzip, 4-bit cache",
    "retrieval:full_cache_dtype=int8+lean3": "Retrieval, with a full copy on the host",
    "h2o+lean4": "H2O, 4-bit cache",
    "snapkv+lean4": "SnapKV, 4-bit cache",
    "streaming": "Sliding window, 16-bit cache",
}
TITLES = {
    "answers_kept": "Answers kept, of the full cache's (higher is better)",
    "kl": "KL from the full cache, nats per token (lower is better)",
}


def draw(ax: Any, points: list[dict[str, str]], measure: str) -> None:
    methods = [x for x in LABELS | {y["method"]: "" for y in points} if x != "full"]
    for index, method in enumerate(methods):
        own = sorted((x for x in points if x["method"] == method), key=lambda x: float(x["ratio"]))
        if not own:
            continue
        shift = 1.015 ** (index - len(methods) / 2)  # so that intervals at one ratio stay apart
        ratios = [shift * float(x["ratio"]) for x in own]
        values, low, high = (
            [float(x[measure + end] or x[measure]) for x in own]
            for end in ("", "_low_95", "_high_95")
        )
        colour = plots.colour(method.partition("+")[0].partition(":")[0])
        label, marker = LABELS.get(method, method), "osD^vX"[index % 6]
        ax.plot(ratios, values, color=colour, marker=marker, markersize=7, label=label)
        ax.vlines(ratios, low, high, color=colour, lw=1, alpha=0.6)
    ticks = sorted({float(x["target_ratio"]) for x in points if x["target_ratio"]})
    ax.set(xscale="log", title=TITLES[measure])
    ax.set_xlabel("Times smaller on the device than the full bfloat16 cache")
    ax.set_xticks(ticks, [f"{x:g}×" for x in ticks])
    ax.xaxis.set_minor_locator(NullLocator())


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--title", default="")
    args = parser.parse_args()
    points = list(csv.DictReader(args.results.read_text("utf-8").splitlines()))
    if not all(x["answers_kept"] for x in points):
        parser.error("this run counted no answers, so use its own frontier.png")
    figure, (answers, kl) = plots.panels(2, width=5.4)
    figure.set_figheight(4.5)
    draw(answers, points, "answers_kept")
    draw(kl, points, "kl")
    answers.set_ylim(-0.04, 1.04)
    answers.yaxis.set_major_formatter(PercentFormatter(1))
    kl.set_yscale("log")
    kl.yaxis.set_major_formatter("{x:g}")
    figure.suptitle(args.title)
    legend = answers.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    plots.write_png(figure, args.out)


if __name__ == "__main__":
    main()
