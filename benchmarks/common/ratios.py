"""The table and the bar chart of speed-ups that several benchmarks share."""

from benchmarks.common.results import Results
from kvlab.cli.output import print_table
from kvlab.report import plots


def print_speed_ups(results: Results) -> None:
    """Prints each row's `seconds`, with their speed-ups over its last entry."""
    cells = []
    for name, row in results.rows.items():
        seconds = row.get("seconds", {})
        for way, own in seconds.items():
            cells.append([name, way, f"{1e3 * own:,.1f}", f"{[*seconds.values()][-1] / own:.2f}"])
    print_table(["Work", "Contender", "ms", "Speed-up"], cells)


def draw(results: Results) -> None:
    """Plots the speed-ups in each row's `seconds` over its last entry, if any row has two."""
    bars: dict[str, tuple[str, float]] = {}
    for name, row in results.rows.items():
        if len(row.get("seconds", ())) > 1:
            *contenders, (baseline, baseline_seconds) = row["seconds"].items()
            bars |= {
                f"{name}: {x} over {baseline}": (x, baseline_seconds / y) for x, y in contenders
            }
    if not bars:
        return
    figure, (ax,) = plots.panels(1, width=9)
    figure.set_figheight(1.2 + 0.3 * len(bars))
    colours = [plots.colour(name) for name, _ in bars.values()]
    ax.bar_label(ax.barh(list(bars), [x for _, x in bars.values()], color=colours), fmt=" %.2f")
    ax.axvline(1, color="grey", lw=1)
    ax.invert_yaxis()
    ax.set(xlabel="Speed-up", title=results.hardware)
    plots.write_png(figure, results.path.with_suffix(".png"))
