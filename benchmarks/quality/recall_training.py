"""Trains each attention variant on each synthetic recall task, and scores it by sequence length.

    python -m benchmarks.quality.recall_training --out FOLDER [--workers 2]

The tasks are multi-query associative recall (MQAR), palindrome and stack. Every variant trains on
the same batches.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.common.side_by_side import run_all
from kvlab.data.recall import TASKS
from kvlab.report import plots

VARIANTS = ["kda", "gdn", "mla", "gdn-h", "kimi-linear"]
LENGTHS = [64, 128, 256]
SETTINGS = {
    **{"context": 256, "num_heads": 2, "head_dim": 64, "mla": {"latent": 64, "rope_dim": 32}},
    "train": {"batch_size": 8, "muon_learning_rate": 0.02, "warmup_steps": 50, "val_tokens": 8192},
}


def train_and_score(variant: str, task: str, args: argparse.Namespace) -> dict[str, Any]:
    started = time.perf_counter()
    run = kvlab.fit(
        "tiny",
        f"generated:{task}",
        attention=variant,
        steps=args.steps,
        settings=SETTINGS | {"num_layers": args.layers, "train.val_every": max(args.steps // 4, 1)},
    )
    seconds = time.perf_counter() - started
    scores = kvlab.recall(
        run.model, task, args.lengths, samples=args.samples, batch_size=32, progress=False
    )
    row: dict[str, Any] = {"accuracy": scores.accuracy, "standard_error": scores.standard_error}
    return row | {"val_loss": run.val_loss, "params": run.params, "seconds": seconds}


def plot_accuracy(ax: Any, name: str, by_length: Mapping[Any, float]) -> None:
    percents = [100 * x for x in by_length.values()]
    ax.plot(list(map(str, by_length)), percents, "o-", label=name, color=plots.colour(name), ms=4)
    ax.set(xlabel="Tokens", ylabel="Accuracy (%)", ylim=(-3, 103))


def draw(results: Results, variants: list[str]) -> None:
    figure, axes = plots.panels(len(TASKS), width=3.6)
    for task, ax in zip(TASKS, axes, strict=True):
        ax.set_title(task)
        for variant in variants:
            plot_accuracy(ax, variant, results.rows[f"{variant} {task}"]["accuracy"])
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(results.hardware)
    plots.write_png(figure, results.path.with_suffix(".png"))


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_size("--variants", VARIANTS, "The attention variants to train.")
    parser.add_size("--layers", 4, "Layers in each model.")
    parser.add_size("--lengths", LENGTHS, "Sequence lengths to score.")
    parser.add_size("--samples", 256, "Examples scored at each length.")
    args = parser.parse_args()
    jobs = {
        f"{variant} {task}": functools.partial(train_and_score, variant, task, args)
        for task, variant in itertools.product(TASKS, args.variants)
    }
    settings = SETTINGS | {"steps": args.steps} | parser.changed_sizes(args)
    draw(run_all(jobs, args.workers, args.out / "recall.json", settings), args.variants)


if __name__ == "__main__":
    main()
