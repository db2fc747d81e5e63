"""What the benchmarks of ratios share. In a row's `seconds`, the last is the baseline."""

import argparse
from pathlib import Path

from benchmarks.common.results import Results
from kvlab.report import plots


def out_folder(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, required=True)
    return parser.parse_args().out


def draw(results: Results) -> None:
    bars: dict[str, tuple[str, float]] = {}
    for name, row in results.rows.items():
        if "seconds" in row:
            *contenders, (baseline, slowest) = row["seconds"].items()
            bars |= {f"{name}: {x} over {baseline}": (x, slowest / y) for x, y in contenders}
    figure, (ax,) = plots.panels(1, width=9)
    figure.set_figheight(1.2 + 0.3 * len(bars))
    colours = [plots.colour(name) for name, _ in bars.values()]
    ax.bar_label(ax.barh(list(bars), [x for _, x in bars.values()], color=colours), fmt=" %.2f")
    ax.axvline(1, color="grey", lw=1)
    ax.invert_yaxis()
    ax.set(xlabel="Speed-up", title=results.hardware)
    plots.write_png(figure, results.path.with_suffix(".png"))
