"""Writes a frontier as an HTML page, with exports for a paper."""

import itertools
import math
import shlex
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import (
    AutoLocator,
    EngFormatter,
    FuncFormatter,
    LogLocator,
    NullLocator,
    PercentFormatter,
)

from kvlab.configs.cache_dtypes import UNQUANTISED
from kvlab.eval.frontier.methods import Method, parse_method
from kvlab.eval.frontier.results import Frontier, Point
from kvlab.io.files import write_text, writing
from kvlab.report import plots
from kvlab.report.exports import write_exports
from kvlab.report.provenance import Provenance, shareable

_MARKERS = "os^Dv<>PX"
_LEGEND: dict[str, Any] = {"frameon": False, "loc": "outside lower center", "ncols": 3}
_MIN_KL = 1e-6  # a log scale cannot show 0, and less is rounding


class _Measure(NamedTuple):
    label: str
    field: str  # of a point, which has its interval too
    is_log: bool = False


_ANSWERS = _Measure("Answers kept", "answers_kept")
_KL = _Measure("KL from the full cache (nats per token)", "kl", is_log=True)


def write_report(result: Frontier, provenance: Provenance) -> None:
    figures = {"frontier": frontier_figure(result)}
    figures["perplexity"] = _figure(result, _Measure("Perplexity", "perplexity", is_log=True))
    if result.full.recall is not None:
        figures["recall"] = _figure(result, _Measure("Recall", "recall"))
    if result.full.accuracy is not None:
        figures["accuracy"] = _figure(result, _Measure("Pass@1", "accuracy"))
    page = plots.page(
        "frontier.html",
        result=result,
        figures={name: plots.svg(figure) for name, figure in figures.items()},
        command=_command,
        provenance=provenance,
    )
    write_text(result.report, page)
    folder, records = (
        result.report.parent,
        [*map(_record, [result.full, *result.points, *result.baseline])],
    )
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
        elif name == "answers_kept_by_kind":
            record |= {f"answers_kept_of_{kind}": x for kind, x in value.items()}
        elif name not in ("flags", "window_kl", "kept"):
            record[name] = value
    return record | {"command": _command(point)}


def frontier_figure(result: Frontier) -> Figure:
    """Plots the answers kept, if any were counted, and KL, against bytes."""
    return _figure(result, *([_ANSWERS, _KL] if result.answers else [_KL]))


def _figure(result: Frontier, *measures: _Measure) -> Figure:
    figure, axes = plots.panels(len(measures), width=9 if len(measures) == 1 else 6)
    for ax, measure in zip(axes, measures, strict=True):
        _plot(ax, result, measure)
    figure.legend(*axes[0].get_legend_handles_labels(), **_LEGEND)
    return figure


def _plot(ax: Any, result: Frontier, measure: _Measure) -> None:
    def line(points: list[Point], **style: Any) -> None:
        points = [x for x in points if getattr(x, measure.field) is not None]
        points.sort(key=lambda x: x.ratio)
        values = [max(getattr(x, measure.field), _MIN_KL * measure.is_log) for x in points]
        if points:
            ax.plot([x.cache_bytes for x in points], values, lw=1.2, **style)
        # Perplexity's intervals mostly show how the windows differ, which all points share.
        for x in points if measure.field != "perplexity" else ():
            interval = getattr(x, f"{measure.field}_interval")
            if interval and not (measure.is_log and interval[0] < _MIN_KL):
                ax.plot([x.cache_bytes] * 2, interval, color=style["color"], lw=0.8, alpha=0.6)

    methods = {x.method: parse_method(x.method) for x in result.points}
    colours = _colours(methods.values())
    for (name, method), marker in zip(methods.items(), itertools.cycle(_MARKERS), strict=False):
        points = [x for x in result.points if x.method == name]
        on_host = points[0].host_cache_bytes > 0
        line(
            points,
            label=plots.plain(name) + " (full cache on the host)" * on_host,
            color=colours[method.conversion, method.policy],
            marker=marker,
            fillstyle="none" if on_host else "full",
            ls="-" if method.cache_dtype in (None, UNQUANTISED, "int8") else "--",
        )
    line(result.baseline, label="Sliding window", color="#999999", marker="x", ls="-.")
    full = {"color": plots.colour("full"), "ls": ":", "label": "Full cache"}
    if measure is _KL:  # whose KL of 0 is off the scale
        ax.plot([], [], **full)
    else:
        ax.axhline(getattr(result.full, measure.field), **full)
    if not (result.points or result.baseline):  # a log scale needs some extent
        ax.set_xlim(result.full_cache_bytes / 16, result.full_cache_bytes)
        ax.set_ylim(*((0.01, 1) if measure is _KL else ax.get_ylim()))
    ax.set(xscale="log", yscale="log" if measure.is_log else "linear", ylabel=measure.label)
    ax.set_xlabel(f"KV cache on the device, for {result.context:,} tokens")
    ax.margins(0.08)
    if not measure.is_log:
        ax.set_ylim(-0.04, 1.04)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    elif (decades := np.ptp(np.log10(ax.get_ylim()))) < 4:  # plain numbers read better
        ax.yaxis.set_major_locator(AutoLocator() if decades < 0.7 else LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_locator(NullLocator())
    _label_sizes(ax, result.full_cache_bytes)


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
    low, high = ax.get_xlim()
    first, last = math.floor(math.log2(full_bytes / high)), math.ceil(math.log2(full_bytes / low))
    ticks = [full_bytes / 2**n for n in range(first, last + 1)]
    if len([x for x in ticks if low <= x <= high]) < 2:  # as with a single ratio
        low, high = ticks[-1], ticks[0]
    ax.set_xlim(low, high)
    above = ax.secondary_xaxis("top", xlabel="Times smaller than the full bf16 cache")
    for axis, formatter in (
        (ax.xaxis, EngFormatter("B", places=1)),
        (above.xaxis, FuncFormatter(lambda size, _: f"{full_bytes / size:.3g}×")),
    ):
        axis.set_ticks([x for x in ticks if low <= x <= high])
        axis.set_major_formatter(formatter)
        axis.set_minor_locator(NullLocator())
