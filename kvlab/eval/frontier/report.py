"""Writes a frontier as an HTML page, with exports for a paper."""

import itertools
import shlex
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, FuncFormatter, LogLocator, NullLocator

from kvlab.configs.cache_dtypes import UNQUANTISED
from kvlab.eval.frontier.methods import Method, parse_method
from kvlab.eval.frontier.results import Frontier, Interval, Point
from kvlab.io.files import write_text, writing
from kvlab.report import plots
from kvlab.report.exports import write_exports
from kvlab.report.provenance import Provenance, shareable

_MARKERS = "os^Dv<>PX"
_LEGEND: dict[str, Any] = {"frameon": False, "loc": "center left", "bbox_to_anchor": (1, 0.5)}
_MIN_KL = 1e-6  # a log scale cannot show 0, and less is rounding

Measure = Callable[[Point], tuple[Any, Interval | None]]


def write_report(result: Frontier, provenance: Provenance) -> None:
    figures = {"frontier": kl_figure(result)}
    # Without intervals: they mostly show how the windows differ, which all points share.
    figures["perplexity"] = _figure(result, "Perplexity", lambda x: (x.perplexity, None), log=True)
    if result.full.recall is not None:
        figures["recall"] = _figure(result, "Recall", lambda x: (x.recall, x.recall_interval))
    if result.full.accuracy is not None:
        figures["accuracy"] = _figure(result, "Pass@1", lambda x: (x.accuracy, x.accuracy_interval))
    page = plots.page(
        "frontier.html",
        result=result,
        figures={name: plots.svg(figure) for name, figure in figures.items()},
        command=_command,
        provenance=provenance,
    )
    write_text(result.report, page)
    folder, records = result.report.parent, [*map(_record, [result.full, *result.points])]
    with writing(folder):
        for stale in {"recall", "accuracy"} - figures.keys():
            (folder / f"{stale}.pdf").unlink(missing_ok=True)
    plots.write_png(figures["frontier"], folder / "frontier.png")
    write_exports(folder, provenance, records, result.table(), figures)


def _command(point: Point) -> str:
    return shlex.join(["kvlab", "eval", "perplexity", *shareable(point.flags)])


def _record(point: Point) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in vars(point).items():
        if name.endswith("_interval"):
            ends = (name.replace("interval", end) for end in ("low_95", "high_95"))
            record |= dict(zip(ends, value or (None, None), strict=True))
        elif name == "kl_by_text":
            record |= {f"kl_on_{kind}": kl for kind, kl in value.items()}
        elif name not in ("flags", "window_kl"):
            record[name] = value
    return record | {"command": _command(point)}


def kl_figure(result: Frontier) -> Figure:
    """Plots KL against bytes, with a grey line through the points that no other beats."""
    figure = _figure(
        result,
        "KL from the full cache (nats per token)",
        lambda x: (None if x is result.full else max(x.kl, _MIN_KL), x.kl_interval),
        log=True,
    )
    ax = figure.axes[0]
    best = sorted((x.cache_bytes, max(x.kl, _MIN_KL)) for x in result.points if x.on_frontier)
    style: dict[str, Any] = {"color": "#cccccc", "lw": 6, "zorder": 1, "solid_capstyle": "round"}
    ax.plot(*zip(*best, strict=True), label="Frontier", **style)
    if best:
        ax.legend(**_LEGEND)
    return figure


def _figure(result: Frontier, label: str, measure: Measure, log: bool = False) -> Figure:
    figure, (ax,) = plots.panels(1, width=8)
    methods = {x.method: parse_method(x.method) for x in result.points}
    colours = _colours(methods.values())
    for (name, method), marker in zip(methods.items(), itertools.cycle(_MARKERS), strict=False):
        points = sorted((x for x in result.points if x.method == name), key=lambda x: x.ratio)
        sizes, colour = [x.cache_bytes for x in points], colours[method.conversion, method.policy]
        values, intervals = zip(*map(measure, points), strict=True)
        line = "-" if method.cache_dtype in (None, UNQUANTISED, "int8") else "--"
        style = {"color": colour, "marker": marker, "ls": line if len(points) > 1 else ""}
        ax.plot(sizes, values, lw=1.2, label=plots.plain(name), **style)
        for size, interval in zip(sizes, intervals, strict=True):
            if interval and not (log and interval[0] < _MIN_KL):
                ax.plot([size, size], interval, color=colour, lw=0.8, alpha=0.6)
    if (full := measure(result.full)[0]) is not None:
        ax.axhline(full, color=plots.colour("full"), ls=":", label="Full cache")
    ax.set(xscale="log", yscale="log" if log else "linear", ylabel=label)
    ax.set_xlabel(f"KV cache for {result.context:,} tokens")
    ax.margins(0.08)
    if log and (decades := np.ptp(np.log10(ax.get_ylim()))) < 4:  # plain numbers read better
        ax.yaxis.set_major_locator(AutoLocator() if decades < 0.7 else LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_locator(NullLocator())
    _label_sizes(ax, result.full_cache_bytes)
    if result.points:
        ax.legend(**_LEGEND)
    return figure


def _colours(methods: Iterable[Method]) -> dict[tuple[str | None, str | None], str]:
    """Gives each pair of conversion and policy its usual colour, or another if that is taken."""
    spare = itertools.cycle(colormaps["tab20b"](np.arange(20) * 9 % 20))
    colours: dict[tuple[str | None, str | None], str] = {}
    for method in methods:
        if (pair := (method.conversion, method.policy)) not in colours:
            name = (method.policy or method.conversion or "full").partition(":")[0]
            usual = to_hex(plots.colour(name))
            colours[pair] = to_hex(next(spare)) if usual in colours.values() else usual
    return colours


def _label_sizes(ax: Any, full_bytes: int) -> None:
    """Puts the ticks at ratios that are powers of two: in bytes below, and as ratios above."""
    limits = ax.get_xlim()
    ticks = [x for n in range(-2, 16) if limits[0] <= (x := full_bytes / 2**n) <= limits[1]]
    above = ax.secondary_xaxis("top", xlabel="Times smaller than the full bf16 cache")
    for axis, formatter in (
        (ax.xaxis, EngFormatter("B", places=1)),
        (above.xaxis, FuncFormatter(lambda size, _: f"{full_bytes / size:.3g}×")),
    ):
        axis.set_ticks(ticks if len(ticks) > 1 else list(limits))
        axis.set_major_formatter(formatter)
        axis.set_minor_locator(NullLocator())
