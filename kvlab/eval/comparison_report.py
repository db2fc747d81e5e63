"""Writes a comparison of attention variants as an HTML page, with exports for a paper."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import yaml
from matplotlib.figure import Figure

from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.eval.comparison_results import HEADINGS, Comparison
from kvlab.eval.diversity import analyse_heads
from kvlab.eval.pca_report import diversity_figure
from kvlab.io.files import write_text
from kvlab.model.size import model_size
from kvlab.report import plots
from kvlab.report.exports import write_exports
from kvlab.report.provenance import Provenance, shareable
from kvlab.train.tasks.language_model import Run


def write_report(comparison: Comparison, runs: Mapping[str, list[Run]], data: str) -> None:
    model = next(iter(runs.values()))[0].model
    config = model.config
    unit = "nats per byte" if config.data.tokenizer == "bytes" else "nats per token"
    settings = {key: value for key, value in io.to_dict(config).items() if key != "attention"}
    figures = {
        "curves": _curves(runs, unit),
        "trade_off": _trade_off(comparison, {x: y[0].model.config for x, y in runs.items()}, unit),
    }
    heads = [analyse_heads(name, seeds[0].model) for name, seeds in runs.items()]
    if heads := [x for x in heads if x.layers]:
        figures["diversity"] = diversity_figure(heads)
    defaults = io.flatten(io.to_dict(Config()))
    changed = {key: x for key, x in io.flatten(settings).items() if x != defaults.get(key)}
    provenance = Provenance(
        f"{', '.join(runs)}, trained from scratch",
        data,
        changed | {"dtype": model.dtype, "cache_dtype": comparison.cache_dtype},
    )
    page = plots.page(
        "comparison.html",
        comparison=comparison,
        headings=HEADINGS,
        config=config,
        dtype=model.dtype,
        data=data,
        unit=unit,
        settings=yaml.safe_dump(shareable(settings), sort_keys=False),
        provenance=provenance,
        **{name: plots.svg(figure) for name, figure in figures.items()},
    )
    write_text(comparison.report, page)
    records = [{"variant": name, **vars(x)} for name, x in comparison.variants.items()]
    table = [HEADINGS, *comparison.rows()]
    write_exports(comparison.report.parent, provenance, records, table, figures)


def _curves(runs: Mapping[str, list[Run]], unit: str) -> Figure:
    """Plots each variant's training and validation loss, with a band that spans the seeds."""
    figure, axes = plots.panels(2)
    for ax, key, title in zip(axes, ("loss", "val_loss"), ("Training", "Validation"), strict=True):
        for name, seeds in runs.items():
            curves = [{row["step"]: row[key] for row in run.metrics if key in row} for run in seeds]
            steps = sorted(set.intersection(*map(set, curves)))
            losses = np.array([[curve[step] for step in steps] for curve in curves])
            colour, marker = plots.colour(name), "." if key == "val_loss" else None
            ax.plot(steps, losses.mean(axis=0), color=colour, marker=marker, lw=1.2, label=name)
            ax.fill_between(steps, losses.min(0), losses.max(0), color=colour, alpha=0.15, lw=0)
        ax.set(title=title, xlabel="Step", ylabel=f"Loss ({unit})")
    axes[0].legend(frameon=False, ncols=2)
    return figure


def _trade_off(comparison: Comparison, configs: Mapping[str, Config], unit: str) -> Figure:
    """Plots validation loss against decoding memory, at two sequence lengths.

    Linear attention's fixed-size state saves memory only when sequences are long.
    """
    (figure, axes), context = plots.panels(2), next(iter(configs.values())).context
    for ax, length in zip(axes, (context, 64 * context), strict=True):
        for name, result in comparison.variants.items():
            config, state = configs[name], result.state_bytes
            if config.windowed_layers and length < config.window_size:  # the rings are not full
                short = replace(config, window_size=length)
                state = model_size(short, cache_dtype=comparison.cache_dtype).state_bytes
            size = (result.cache_bytes_per_token * length + state) / 1024
            losses, colour = result.val_losses, plots.colour(name)
            ax.plot([size, size], [min(losses), max(losses)], color=colour)
            ax.plot(size, result.val_loss, "o", color=colour, label=name, clip_on=False)
        ax.set(
            title=f"A sequence of {length:,} tokens",
            xlabel="KV cache and recurrent state (KiB)",
            ylabel=f"Validation loss ({unit})",
        )
        ax.margins(y=0.08)
        ax.set_xlim(0, 1.08 * ax.dataLim.xmax)
    axes[1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
