"""Trains six-head models with each attention, and draws the low-rank KV (LRKV) paper's figure.

    python -m benchmarks.quality.head_diversity TEXT --out FOLDER [--workers 6]

The models are the paper's smallest, with its optimiser, but narrower and on bytes. LRKV's ranks and
the latent of multi-head latent attention (MLA) are the same shares of a head as there. Each is
trained from several seeds, to show whether the variants differ by more than seeds do. The defaults
suit an accelerator. It writes diversity.png and diversity.md.
"""

import argparse
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.side_by_side import run_all
from kvlab.eval.diversity import analyse_heads
from kvlab.model.size import model_size
from kvlab.report import plots

HEADS = 6
Runs = Mapping[str, list[dict[str, Any]]]  # each model's rows, one for a seed


def models(head: int) -> dict[str, dict[str, Any]]:
    """Returns each model's attention settings, for this head dimension."""

    def lrkv(rank: int) -> dict[str, Any]:
        return {"attention": "lrkv", "lrkv.key_rank": rank, "lrkv.value_rank": rank}

    named = {"mha": {"attention": "mha"}}
    named |= {f"lrkv:rank={x}": lrkv(x) for x in (head // 2, head // 8)}
    return named | {name: {"attention": name} for name in ("gqa", "mqa", "mla")}


def train(name: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    head, width = args.head_dim, HEADS * args.head_dim
    settings = {"num_layers": args.layers, "head_dim": head, "width": width, "mlp_width": 4 * width}
    settings |= {"vocab_size": 257, "data.tokenizer": "bytes", "context": args.context}
    settings |= {"mla.latent": head, "mla.rope_dim": head // 2}
    schedule = {"steps": args.steps, "batch_size": args.rows, "warmup_steps": args.steps // 20}
    schedule |= {"microbatch_size": None, "remat": False, "val_every": args.steps}
    schedule |= {"log_every": 100, "val_tokens": 16 * args.rows * args.context}
    settings |= {f"train.{key}": x for key, x in schedule.items()} | models(head)[name]
    run = kvlab.fit("lrkv-128m", args.data, settings=settings, seed=seed, progress=False)
    layers = analyse_heads(name, run.model, seed).layers
    return {
        "val_loss": run.val_loss,
        "params": run.params,
        "cache_bytes": model_size(run.model.config).cache_bytes_per_token,
        "rank": float(np.mean([x.effective_rank for x in layers])),
        "untrained_rank": float(np.mean([x.at_init.effective_rank for x in layers])),
        "curves": [x.cumulative_variance for x in layers],
        "untrained_curve": layers[0].at_init.cumulative_variance,
    }


def table(runs: Runs) -> str:
    """Gives each model's means and spreads, and tests whether the models differ at all."""
    measures = {"val_loss": "Loss", "rank": "Effective rank"}
    values = {key: [[row[key] for row in x] for x in runs.values()] for key in measures}
    has_spread = min(map(len, runs.values())) > 1
    lines = [
        "| Attention | Parameters | Cache bytes a token | Loss | Effective rank | Untrained |",
        "|---" * 6 + "|",
    ]
    for (name, rows), *found in zip(runs.items(), *values.values(), strict=True):
        first, untrained = rows[0], np.mean([x["untrained_rank"] for x in rows])
        cells = [name, f"{first['params']:,}", f"{first['cache_bytes']:,}"]
        for x in found:
            cells.append(
                f"{np.mean(x):.4f}" + (f" ± {np.std(x, ddof=1):.4f}" if has_spread else "")
            )
        lines.append(f"| {' | '.join(cells)} | {untrained:.4f} |")
    if has_spread and len(runs) > 1:
        lines.append("\n± is the standard deviation over seeds. By one-way analysis of variance:\n")
        for key, title in measures.items():
            test = stats.f_oneway(*values[key])
            lines.append(f"- {title}: F = {test.statistic:.3g}, p = {test.pvalue:.2g}")
    return "\n".join(lines) + "\n"


def draw(runs: Runs, path: Path) -> None:
    """Plots the first, middle and last layers. A band spans the seeds."""
    figure, axes = plots.panels(3, width=4)
    colours, counts = plots.distinct_colours(runs), range(1, HEADS + 1)
    first = next(iter(runs.values()))[0]
    depth = len(first["curves"])
    for ax, layer in zip(axes, (0, depth // 2, depth - 1), strict=True):
        for name, rows in runs.items():
            curves, colour = np.array([x["curves"][layer] for x in rows]), colours[name]
            ax.plot(counts, curves.mean(0), "o-", ms=3, lw=1.2, color=colour, label=name)
            ax.fill_between(counts, curves.min(0), curves.max(0), color=colour, alpha=0.2, lw=0)
        ax.plot(counts, first["untrained_curve"], ":", color="grey", label="Untrained")
        ax.axhline(0.9, color="grey", ls="--", lw=1, label="90%")
        ax.set(title=f"Layer {layer}", xlabel="Components")
    axes[0].set_ylabel("Cumulative variance of the heads")
    axes[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    plots.write_png(figure, path)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", help="Trains only these, such as mha and mla.")
    parser.add_size("--steps", 800, "Optimiser steps.")
    parser.add_size("--rows", 32, "Rows in a step.")
    parser.add_size("--context", 512, "Bytes in a row.")
    parser.add_size("--layers", 12, "Layers in each model.")
    parser.add_size("--head-dim", 64, "The size of each of the six heads.")
    args = parser.parse_args()
    known = list(models(args.head_dim))
    if not set(names := args.models or known) <= set(known):
        parser.error(f"--models must be among {', '.join(known)}")
    jobs = {
        f"{name}, seed {seed}": functools.partial(train, name, seed, args)
        for seed in range(args.seeds)
        for name in names
    }
    settings = {
        x: getattr(args, x) for x in ("data", "steps", "rows", "context", "layers", "head_dim")
    }
    rows = run_all(jobs, args.workers, args.out / "diversity.json", settings).rows
    runs = {name: [rows[f"{name}, seed {x}"] for x in range(args.seeds)] for name in names}
    draw(runs, args.out / "diversity.png")
    (args.out / "diversity.md").write_text(text := table(runs))
    print(text)


if __name__ == "__main__":
    main()
