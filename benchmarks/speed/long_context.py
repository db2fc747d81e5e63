"""Times a decode step by attention variant and context length, as the Kimi Linear paper does.

    python -m benchmarks.speed.long_context --out FOLDER [--recall recall.json]

It compares multi-head latent attention (MLA) with the linear-attention hybrids, and multi-head
attention (MHA) with MLA and low-rank KV (LRKV). The weights and the KV caches are random numbers.
`--recall` adds a chart of recall accuracy against speed-up, from the results of
`benchmarks.quality.recall_training`. On an accelerator the attention has the paper's shapes.
At 1M tokens the caches take 11 GB on a CPU, and 17 GB in bf16 on an accelerator.
"""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import kvlab
from benchmarks.common.decoder_state import Decoding, per_step
from benchmarks.common.flags import Parser
from benchmarks.common.results import FORMAT_VERSION, Results
from benchmarks.common.timing import peak_rates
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
HALF_RANK = 42 if ON_CPU else 60  # the largest even rank that halves MHA's KV cache
RANKS = {"key_rank": HALF_RANK, "value_rank": HALF_RANK}
AGAINST_MHA: dict[str, dict[str, Any]] = {
    "mla": {"attention": "mla"},
    "lrkv, factored": {"attention": "lrkv", "lrkv": RANKS | {"rotary": "factored"}},
    "lrkv, rebuilt": {"attention": "lrkv", "lrkv": RANKS},
    "lrkv, whole keys": {"attention": "lrkv", "lrkv": {"whole_keys": True, "value_rank": 16}},
    "mha": {"attention": "mha"},
}
HYBRIDS = ["kimi-linear", "gdn-h"]
# A hybrid has a KV cache in one layer of four, so this batch takes the memory of one MLA sequence.
EQUAL_MEMORY = 4


def model_of(shapes: dict[str, Any], **settings: Any) -> Decoder:
    return for_inference(kvlab.build(kvlab.preset("tiny", **shapes, **settings)))


def measure(batches: dict[str, tuple[Decoder, int]], context: int, peaks: Any) -> dict[str, Any]:
    """Returns a decode step's seconds and roofline, for each pair of model and batch size."""

    def begin(name: str) -> Decoding:
        return Decoding(*batches[name], context, STEPS, ROUNDS + 1)

    with ThreadPoolExecutor(1 if ON_CPU else None) as pool:  # to compile in parallel
        runs = dict(zip(batches, pool.map(begin, batches), strict=True))
    rooflines = {name: run.roofline(peaks) for name, run in runs.items()}
    return {"seconds": per_step(runs, ROUNDS), "floors": rooflines}


def table(row: dict[str, Any], baseline: str) -> str:
    """Gives each speed-up beside that of the rooflines, which no slow baseline can inflate."""
    floors = {name: max(x.values()) for name, x in row["floors"].items()}
    lines = [
        "| Attention | ms a step | Times its roofline | Speed-up | Speed-up of the rooflines |",
        "|---" * 5 + "|",
    ]
    for name, seconds in row["seconds"].items():
        tokens = EQUAL_MEMORY if name.endswith("at equal memory") else 1
        own = f"{name} | {1e3 * seconds:.3g} | {seconds / floors[name]:.2f}"
        gains = (tokens * x[baseline] / x[name] for x in (row["seconds"], floors))
        lines.append(f"| {own} | " + " | ".join(f"{x:.2f}" for x in gains) + " |")
    return "\n".join(lines) + "\n"


def token_label(count: int) -> str:
    """Returns a token count as the axis shows it, such as 4k or 1M."""
    unit, suffix = next(x for x in ((1 << 20, "M"), (1 << 10, "k"), (1, "")) if count % x[0] == 0)
    return f"{count // unit}{suffix}"


def draw(results: Results, contexts: list[int], hybrids: list[str], recall: Path | None) -> None:
    """Plots latency against context length and, given `recall`, accuracy against speed-up."""
    figure, axes = plots.panels(2 if recall else 1)
    rows = [results.rows[str(context)] for context in contexts]
    longest = token_label(contexts[-1])
    for name in ("mla", *hybrids):
        style = {"color": plots.colour(name), "marker": "o", "ms": 4}
        axes[0].plot(contexts, [1e3 * x["seconds"][name] for x in rows], label=name, **style)
        if name in hybrids:
            steps = [x["seconds"][f"{name} at equal memory"] for x in rows]
            axes[0].plot(contexts, [1e3 * x / EQUAL_MEMORY for x in steps], "--", **style)
        if recall:
            scores = read_versioned(recall, FORMAT_VERSION)["rows"]
            quality = [scores[f"{name} {task}"]["accuracy"]["256"] for task in TASKS]
            speed_up = rows[-1]["seconds"]["mla"] / rows[-1]["seconds"][name]
            axes[1].plot(speed_up, 100 * statistics.fmean(quality), **style | {"ms": 9})
            axes[1].set(xlabel=f"Decode speed-up over MLA at {longest} tokens, batch 1")
            axes[1].set(ylabel="Mean recall at 256 tokens (%)", title="Quality, of smaller models")
    axes[0].plot([], "--", color="grey", label="at MLA's memory (batch 4)")
    axes[0].set(xscale="log", yscale="log", xlabel="Context (tokens)", title=results.hardware)
    axes[0].set_xticks(contexts, [token_label(x) for x in contexts])
    axes[0].set_xticks([], minor=True)
    axes[0].set_ylabel("Time per output token (ms)")
    axes[0].legend(frameon=False)
    plots.write_png(figure, results.path.with_suffix(".png"))


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recall", type=Path, help="The recall.json of recall_training.")
    parser.add_size("--contexts", CONTEXTS, "Context lengths for MLA and the hybrids.")
    parser.add_size("--mha-context", 32768, "The context length of the comparison with MHA.")
    parser.add_size("--hybrids", HYBRIDS, "The hybrids to time.", choices=HYBRIDS)
    for name in ("width", "mlp_width"):
        parser.add_size(f"--{name.replace('_', '-')}", SHAPES[name], f"The models' {name}.")
    args = parser.parse_args()
    shapes = SHAPES | {"width": args.width, "mlp_width": args.mlp_width}
    results = Results(args.out / "long_context.json", shapes | parser.changed_sizes(args))
    models = {name: model_of(shapes, attention=name) for name in (*args.hybrids, "mla")}
    peaks = results.get("ceilings", lambda: peak_rates(models["mla"].dtype))
    rivals = {name: (model_of(shapes, **x), 1 if ON_CPU else 8) for name, x in AGAINST_MHA.items()}
    results.get("against MHA", lambda: measure(rivals, args.mha_context, peaks))
    batches = {name: (model, 1) for name, model in models.items()}
    batches |= {f"{name} at equal memory": (models[name], EQUAL_MEMORY) for name in args.hybrids}
    for context in sorted(args.contexts, reverse=True):
        results.get(str(context), functools.partial(measure, batches, context, peaks))
    draw(results, sorted(args.contexts), args.hybrids, args.recall)
    longest, against_mha = results.rows[str(max(args.contexts))], results.rows["against MHA"]
    text = f"{table(longest, 'mla')}\n{table(against_mha, 'mha')}"
    results.path.with_suffix(".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
