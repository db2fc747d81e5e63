"""Compares expert offloading policies with Cache-MoE, a least-recently-used cache of experts.

    python -m benchmarks.speed.expert_cache MODEL --translation wmt16.jsonl \\
        --summarisation xsum.jsonl --out FOLDER

Recorded routes are replayed with a modelled host-to-device link, and each policy is also timed on
this machine. Either file may be a folder of prose instead. The route predictor trains on prompts
that are not reported. Each stage is saved, and the same command resumes.
"""

import dataclasses
import functools
import itertools
import time
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.speed.expert_prompts import INSTRUCTIONS, prompts
from kvlab.checkpoints.models import loaded
from kvlab.cli.output import print_table
from kvlab.io.files import digest
from kvlab.model.decoder import Decoder
from kvlab.offload.policies import POLICIES
from kvlab.offload.traces import Trace, read_trace
from kvlab.report import plots
from kvlab.train.tasks.routes import recalls

SLOTS, BATCHES = [1, 3, 4, 12], [1, 4, 8, 16]
TABLE_BATCH = 4
expertflow_with = functools.partial(dataclasses.replace, POLICIES["expertflow"])
ABLATIONS = {
    "without the scheduler": expertflow_with(schedule=False),
    "without the shared pool": expertflow_with(shared=False),
    "without the predictor": expertflow_with(forecast="history", schedule=False),
}


def recorded(model: Decoder, texts: list[str], path: Path, **options: Any) -> Trace:
    """Returns the routing trace at `path`, recording it first if it is missing."""
    if not path.exists():
        kvlab.record_routes(
            model, texts, path, batch_size=32, temperature=0, ignore_eos=True, **options
        )
    return read_trace(path)


def replayed(model: Decoder, trace: Trace, slots: int, batch: int, policies: Any) -> dict[str, Any]:
    """Replays a trace under each policy, with experts sized as bf16 whatever the model's dtype."""
    size = 2 * trace.expert_bytes // jnp.dtype(model.dtype).itemsize
    options: dict[str, Any] = {"expert_policy": policies, "batch_size": batch, "expert_bytes": size}
    runs = kvlab.replay_routes(trace, slots, **options).runs
    return {run.policy: dict(list(vars(run).items())[2:]) for run in runs}


def measured(
    model: Decoder, texts: list[str], slots: int, new: int, predictor: Path
) -> dict[str, Any]:
    """Times each policy, and checks that it generates the same tokens as without offloading."""
    offloaded = loaded(model, experts_on_host=True)
    run = functools.partial(
        kvlab.generate, prompts=texts, batch_size=TABLE_BATCH, temperature=0, ignore_eos=True
    )
    settings: dict[str, Any] = {"resident": {"model": model}}
    for name in (name for name in POLICIES if name != "perfect"):
        settings[name] = {"model": offloaded, "expert_slots": slots, "expert_policy": name}
        if POLICIES[name].forecast == "predictor":
            settings[name]["route_predictor"] = predictor
    rows, expected = {}, None
    for name, options in settings.items():
        run(**options, max_new_tokens=(new - 1) // 32 * 32 + 1)  # compiles the same shapes
        started = time.perf_counter()
        result = run(**options, max_new_tokens=new)
        rows[name] = {
            "seconds": time.perf_counter() - started,
            "decode_tokens_per_s": result.decode_tokens_per_s,
        }
        rows[name] |= vars(result.experts) if result.experts else {}
        if result.outputs != (expected := expected or result.outputs):
            raise SystemExit(f"{name} generated other tokens than the model without offloading.")
    return rows


def print_replays(rows: dict[str, Any], task: str, cells: list[tuple[int, int]]) -> None:
    """Prints each policy's traffic and modelled speed-up, with its range over the chart."""
    doubled = {"lru at twice the batch": rows[f"{task} at twice the batch"]["lru"]}
    table, lines = rows[f"{task} table"] | doubled, []
    charted = [rows[f"{task} {slots} {batch}"] for slots, batch in cells]

    def speed_up(runs: dict[str, Any], name: str) -> float:
        return runs["lru"]["modelled_seconds"] / runs[name]["modelled_seconds"]

    for name, row in table.items():
        each = [speed_up(x, name) for x in charted if name in x]
        span = f"{min(each):.2f} to {max(each):.2f}" if each else ""
        stalled = row["modelled_stall_seconds"] / row["modelled_seconds"]
        traffic = f"{row['hit_ratio']:.0%}", f"{row['bytes_moved'] / 1e9:.1f}", f"{stalled:.0%}"
        lines.append([name, *traffic, f"{speed_up(table, name):.2f}", span])
    print_table(["Policy", "Hits", "GB moved", "Stalled", "Speed-up", "In the chart"], lines)


def draw(rows: dict[str, Any], cells: list[tuple[int, int]], path: Path) -> None:
    """Plots each policy's modelled speed-up over Cache-MoE, by slots and batch size."""
    figure, axes = plots.panels(2, width=10, stacked=True)
    shown = list(POLICIES)[1:]
    for ax, task in zip(axes, INSTRUCTIONS, strict=True):
        times = [
            {k: x["modelled_seconds"] for k, x in rows[f"{task} {s} {b}"].items()} for s, b in cells
        ]
        for index, name in enumerate(shown):
            where = np.arange(len(cells)) + 0.12 * (index - (len(shown) - 1) / 2)
            heights = [x["lru"] / x[name] for x in times]
            ax.bar(where, heights, 0.12, color=plots.colour(name), label=name)
        ax.axhline(1, color=plots.colour("lru"), lw=1)
        ax.set_xticks(range(len(cells)), [f"{slots},{batch}" for slots, batch in cells])
        ax.set(title=task.title(), ylabel="Modelled speed-up over Cache-MoE")
    axes[1].set_xlabel("Slots per layer, batch")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    plots.write_png(figure, path)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    for task in INSTRUCTIONS:
        parser.add_argument(f"--{task}", required=True)
    parser.add_argument("--out", type=Path, required=True)
    for name, default in {"train-prompts": 32, "test-prompts": 32, "new-tokens": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--untimed", action="store_true", help="Skips the timed runs, and only replays."
    )
    parser.add_size("--slots", SLOTS, "The numbers of expert slots per layer to replay.")
    parser.add_size("--batches", BATCHES, "The batch sizes to replay.")
    args = parser.parse_args()
    cells = list(itertools.product(args.slots, args.batches))
    keys = ("model", "train_prompts", "test_prompts", "new_tokens")
    model, predictor = kvlab.load(args.model), args.out / "predictor"
    table_slots, count = max(model.config.moe.num_experts // 4, 1), args.test_prompts
    texts = {x: prompts(x, getattr(args, x), count + args.train_prompts) for x in INSTRUCTIONS}
    settings = {key: getattr(args, key) for key in keys} | {"data": digest(texts)}
    results = Results(args.out / "results.json", settings)
    record = functools.partial(recorded, model, max_new_tokens=args.new_tokens)
    train = record(
        [x for task in texts.values() for x in task[count:]], args.out / "train.safetensors"
    )
    kvlab.train_routes(model, train, predictor)
    for task in INSTRUCTIONS:
        trace = record(
            texts[task][:count], args.out / f"{task}.safetensors", route_predictor=predictor
        )
        recall = results.get(
            f"{task} recall", functools.partial(recalls, trace, train.sequences), show=False
        )
        print(
            f"{task}: the predictor finds {recall[0]:.0%} of a token's experts, and guessing the "
            f"most frequent {recall[1]:.0%}."
        )
        replays: dict[str, Any] = {f"{s} {b}": (s, b, POLICIES) for s, b in cells}
        replays["table"] = table_slots, TABLE_BATCH, POLICIES | ABLATIONS
        replays["at twice the batch"] = table_slots, 2 * TABLE_BATCH, "lru"
        for name, sizes in replays.items():
            replay = functools.partial(replayed, model, trace, *sizes)
            results.get(f"{task} {name}", replay, show=False)
        print(f"With {table_slots} slots a layer at batch {TABLE_BATCH}:")
        print_replays(results.rows, task, cells)
    draw(results.rows, cells, args.out / "experts.png")
    if not args.untimed:
        some = texts["translation"][: 2 * TABLE_BATCH]
        timed = Results(args.out / "measured.json", settings)
        timed.get(
            "measured", lambda: measured(model, some, table_slots, args.new_tokens, predictor)
        )


if __name__ == "__main__":
    main()
