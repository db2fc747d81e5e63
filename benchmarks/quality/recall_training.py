"""Trains each variant on each recall task, on the same batches, and scores it by length.

python -m benchmarks.quality.recall_training --out FOLDER [--workers 2]
"""

import argparse
import functools
import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kvlab
from benchmarks.common.results import Results
from benchmarks.common.side_by_side import run_all
from kvlab.data.recall import TASKS
from kvlab.report import plots

VARIANTS = ("kda", "gdn", "mla", "gdn-h", "kimi-linear")
LENGTHS = (64, 128, 256)
SETTINGS = {
    **{"context": 256, "num_heads": 2, "head_dim": 64, "mla": {"latent": 64, "rope_dim": 32}},
    "train": {"batch_size": 8, "muon_learning_rate": 0.02, "warmup_steps": 50, "val_tokens": 8192},
}


def train_and_score(variant: str, task: str, steps: int) -> dict[str, Any]:
    started = time.perf_counter()
    run = kvlab.fit(
        "tiny",
        f"generated:{task}",
        attention=variant,
        steps=steps,
        settings=SETTINGS | {"train.val_every": steps // 4},
    )
    seconds = time.perf_counter() - started
    scores = kvlab.recall(run.model, task, LENGTHS, samples=256, batch_size=32, progress=False)
    row: dict[str, Any] = {"accuracy": scores.accuracy, "standard_error": scores.standard_error}
    return row | {"val_loss": run.val_loss, "params": run.params, "seconds": seconds}


def plot_accuracy(ax: Any, name: str, by_length: Mapping[Any, float]) -> None:
    percents = [100 * x for x in by_length.values()]
    ax.plot(list(map(str, by_length)), percents, "o-", label=name, color=plots.colour(name), ms=4)
    ax.set(xlabel="Tokens", ylabel="Accuracy (%)", ylim=(-3, 103))


def draw(results: Results) -> None:
    figure, axes = plots.panels(len(TASKS), width=3.6)
    for task, ax in zip(TASKS, axes, strict=True):
        ax.set_title(task)
        for variant in VARIANTS:
            plot_accuracy(ax, variant, results.rows[f"{variant} {task}"]["accuracy"])
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(results.hardware)
    plots.write_png(figure, results.path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    jobs = {
        f"{variant} {task}": functools.partial(train_and_score, variant, task, args.steps)
        for task, variant in itertools.product(TASKS, VARIANTS)
    }
    draw(run_all(jobs, args.workers, args.out / "recall.json", SETTINGS | {"steps": args.steps}))


if __name__ == "__main__":
    main()
