"""Decode time by attention variant, and the Kimi Linear paper's two charts.

    python -m benchmarks.speed.long_context --out FOLDER [--recall recall.json]

The weights are random, and caches start full of random numbers. `--recall` takes the result of
`benchmarks.quality.recall_training` as the quality. An accelerator gets the paper's attention shapes.
At 1M tokens the caches take 11 GB on a CPU, and 17 GB in an accelerator's bf16.
"""

import argparse
import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import kvlab
from benchmarks.common.decoder_state import Decoding, per_step
from benchmarks.common.results import FORMAT_VERSION, Results
from benchmarks.common.timing import ceilings
from kvlab.data.recall import TASKS
from kvlab.io.files import read_versioned
from kvlab.model.building import for_inference
from kvlab.model.decoder import Decoder
from kvlab.report import plots

ON_CPU = jax.default_backend() == "cpu"
CONTEXTS = [4096 * 4**n for n in range(5)]
ROUNDS, STEPS = 7, 2 if ON_CPU else 16
SHAPES = {"num_layers": 4, "head_dim": 128, "match_params": False, "mlp": "swiglu"} | (
    {"width": 768, "num_heads": 6, "mlp_width": 2048, "mla": {"latent": 128, "rope_dim": 64}}
    if ON_CPU
    else {"width": 2304, "num_heads": 32, "mlp_width": 9216, "mla": {"latent": 512, "rope_dim": 64}}
)
HALF_RANK = 42 if ON_CPU else 60  # the largest even one at which LRKV's cache is half of MHA's
RANKS = {"key_rank": HALF_RANK, "value_rank": HALF_RANK}
AGAINST_MHA: dict[str, dict[str, Any]] = {
    "mla": {"attention": "mla"},
    "lrkv, factored": {"attention": "lrkv", "lrkv": RANKS | {"rotary": "factored"}},
    "lrkv, rebuilt": {"attention": "lrkv", "lrkv": RANKS},
    "mha": {"attention": "mha"},
}
HYBRIDS = ("kimi-linear", "gdn-h")
EQUAL_MEMORY = 4  # rows of a hybrid, whose cache is in one layer of four, for one of MLA


def model_of(**settings: Any) -> Decoder:
    return for_inference(kvlab.build(kvlab.preset("tiny", **SHAPES, **settings)))


def measure(batches: dict[str, tuple[Decoder, int]], context: int, limits: Any) -> dict[str, Any]:
    def begin(name: str) -> Decoding:
        return Decoding(*batches[name], context, STEPS, ROUNDS + 1)

    with ThreadPoolExecutor(1 if ON_CPU else None) as pool:  # to compile side by side
        runs = dict(zip(batches, pool.map(begin, batches), strict=True))
    floors = {name: run.floors(limits) for name, run in runs.items()}
    return {"seconds": per_step(runs, ROUNDS), "floors": floors}


def draw(results: Results, recall: Path | None) -> None:
    figure, axes = plots.panels(2 if recall else 1)
    rows = [results.rows[str(context)] for context in CONTEXTS]
    for name in ("mla", *HYBRIDS):
        style = {"color": plots.colour(name), "marker": "o", "ms": 4}
        axes[0].plot(CONTEXTS, [1e3 * x["seconds"][name] for x in rows], label=name, **style)
        if name in HYBRIDS:
            steps = [x["seconds"][f"{name} at equal memory"] for x in rows]
            axes[0].plot(CONTEXTS, [1e3 * x / EQUAL_MEMORY for x in steps], "--", **style)
        if recall:
            scores = read_versioned(recall, FORMAT_VERSION)["rows"]
            quality = [scores[f"{name} {task}"]["accuracy"]["256"] for task in TASKS]
            speed_up = rows[-1]["seconds"]["mla"] / rows[-1]["seconds"][name]
            axes[1].plot(speed_up, 100 * statistics.fmean(quality), **style | {"ms": 9})
            axes[1].set(xlabel="Decode speed-up over MLA at 1M tokens, batch 1")
            axes[1].set(ylabel="Mean recall at 256 tokens (%)", title="Quality, of smaller models")
    axes[0].plot([], "--", color="grey", label="at MLA's memory (batch 4)")
    axes[0].set(xscale="log", yscale="log", xlabel="Context (tokens)", title=results.hardware)
    axes[0].set_xticks(CONTEXTS, ["4k", "16k", "64k", "256k", "1M"])
    axes[0].set_xticks([], minor=True)
    axes[0].set_ylabel("Time per output token (ms)")
    axes[0].legend(frameon=False)
    plots.write_png(figure, results.path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recall", type=Path)
    args = parser.parse_args()
    results = Results(args.out / "long_context.json", SHAPES)
    models = {name: model_of(attention=name) for name in (*HYBRIDS, "mla")}
    limits = results.get("ceilings", lambda: ceilings(models["mla"].dtype))
    rivals = {name: (model_of(**x), 1 if ON_CPU else 8) for name, x in AGAINST_MHA.items()}
    results.get("against MHA", lambda: measure(rivals, 32768, limits))
    batches = {name: (model, 1) for name, model in models.items()}
    batches |= {f"{name} at equal memory": (models[name], EQUAL_MEMORY) for name in HYBRIDS}
    for context in reversed(CONTEXTS):
        results.get(str(context), functools.partial(measure, batches, context, limits))
    draw(results, args.recall)


if __name__ == "__main__":
    main()
