"""Trains small mixtures that route a token to one expert, and replays ExpertFlow on their routes.

    python -m benchmarks.speed.top_1_experts train.jsonl held-out.jsonl --out FOLDER

The routes are those of held-out passages, fed in token by token after a prompt. All times are
modelled, for Switch Transformer's experts on an NVIDIA A40. The same command resumes.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source
from kvlab.inference.engine import Engine
from kvlab.inference.recording import read_all_routes, with_predictions
from kvlab.offload.predictor import predictor_for
from kvlab.offload.traces import Trace
from kvlab.report import plots

# Switch-Base's expert is two matrices of 768 by 3,072, here in bfloat16, and its decoder has six
# layers of them. The A40's PCIe 4.0 x16 link carries about 25 GB/s. The times of computing are the
# replay's defaults, which are above the A40's roofline: 14 us for an expert and 41 us for a layer.
HARDWARE: dict[str, Any] = {"expert_bytes": 2 * 768 * 3072 * 2, "link_gb_per_s": 25}
LAYERS, PROMPT, NEW_TOKENS = 6, 32, 32
POLICIES = ["lru", "early-router", "expertflow", "perfect"]
# The paper's speed-ups on WMT16 and XSUM, by slots per layer and batch (arXiv 2410.17954).
PUBLISHED = {
    (1, 4): (1.83, 1.84),
    (1, 8): (1.86, 1.87),
    (1, 16): (1.87, 1.87),
    (3, 4): (1.78, 1.86),
    (3, 8): (1.90, 1.96),
    (3, 16): (1.96, 1.99),
}
CELLS = list(itertools.product([1, 3, 8], [4, 8, 16]))


def documents(data: str) -> list[str]:
    return ["".join(x) for x in find_source(data, DataConfig()).documents()]


def train_tokenizer(data: str, size: int, path: Path) -> Path:
    """Bytes would leave a router too few kinds of token for its experts."""
    if not path.exists():
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(documents(data), size, show_progress=False)
        tokenizer.save(str(path))
    return path


def held_out_routes(experts: int, args: Any) -> tuple[Trace, dict[str, float]]:
    """Trains a mixture and its route predictor, and returns their trace with how they did."""
    folder = args.out / f"experts-{experts}"
    tokenizer = train_tokenizer(args.train, args.vocabulary, args.out / "tokenizer.json")
    config = kvlab.preset(
        "tiny-moe",
        vocab_size=args.vocabulary,
        num_layers=args.layers,
        width=64,
        head_dim=16,
        # Renormalised, a token's one weight would be 1, and the router would get no gradient.
        moe={"num_experts": experts, "top_k": 1, "width": 32, "renormalize": False},
        data={"tokenizer": str(tokenizer)},
        train={"optimizer": "adamw", "learning_rate": 0.005, "val_every": args.steps},
    )
    run = kvlab.fit(config, args.train, steps=args.steps, out=folder / "model")
    model, length = run.model, PROMPT + NEW_TOKENS
    routes = kvlab.train_routes(
        model, args.train, folder / "predictor", max_tokens=args.route_tokens, epochs=4
    )
    tokens = model.require_tokenizer().encode("".join(documents(args.held_out)))
    starts = np.random.default_rng(0).integers(len(tokens) - length, size=args.passages)
    passages = [tokens[start : start + length] for start in starts]
    trace = read_all_routes(Engine.of(model), passages, [PROMPT] * len(passages), False)
    trace = with_predictions(trace, model, predictor_for(model, routes.out))
    chosen = np.concatenate([x.routes[..., 0] for x in trace.sequences])
    guessed = np.concatenate([np.argmax(x.chances, axis=2) for x in trace.sequences])  # type: ignore[arg-type]
    used = float(np.mean([len(set(layer)) for layer in chosen.T]))
    return trace, {"loss": run.val_loss, "recall": float(np.mean(guessed == chosen)), "used": used}


def measure(experts: int, args: Any) -> dict[str, Any]:
    trace, row = held_out_routes(experts, args)

    def replay(slots: int, batch: int) -> Any:
        return kvlab.replay_routes(
            trace, slots, expert_policy=POLICIES, batch_size=batch, **HARDWARE
        )

    return row | {
        f"{slots},{batch}": {x.policy: vars(x) for x in replay(slots, batch).runs}
        for slots, batch in CELLS
    }


def speed_ups(row: dict[str, Any], policy: str) -> list[float]:
    cells = (row[f"{slots},{batch}"] for slots, batch in CELLS)
    return [x["lru"]["modelled_seconds"] / x[policy]["modelled_seconds"] for x in cells]


def draw(rows: dict[str, Any], path: Path) -> None:
    figure, axes = plots.panels(len(rows), width=9, stacked=True)
    figure.set_figheight(2.6 * len(rows))
    places = np.arange(len(CELLS))
    for ax, (experts, row) in zip(axes, rows.items(), strict=True):
        for index, name in enumerate(POLICIES[1:]):
            heights, colour = speed_ups(row, name), plots.colour(name)
            ax.bar(places + 0.27 * (index - 1), heights, 0.27, color=colour, label=name)
        where = np.repeat([*map(CELLS.index, PUBLISHED)], 2)
        published = np.ravel([*PUBLISHED.values()])
        ax.plot(where, published, "k_", ms=16, label="ExpertFlow as published, measured")
        ax.axhline(1, color=plots.colour("lru"), lw=1)
        ax.set_xticks(places, [f"{slots},{batch}" for slots, batch in CELLS])
        ax.set(title=f"One of {experts} experts", ylabel="Modelled speed-up\nover Cache-MoE")
    axes[-1].set_xlabel("Slots per layer, batch")
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=4, frameon=False)
    plots.write_png(figure, path)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("train")
    parser.add_argument("held_out")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--experts", type=int, nargs="+", default=[32, 64, 128])
    parser.add_size("--layers", LAYERS, "Layers of experts.")
    parser.add_size("--vocabulary", 2048, "The tokenizer's size.")
    parser.add_size("--steps", 400, "Training steps of 1,024 tokens.")
    parser.add_size("--route-tokens", 32_768, "Tokens that train the route predictor.")
    parser.add_size("--passages", 64, "Held-out passages to replay.")
    args = parser.parse_args()
    results = Results(args.out / "results.json", HARDWARE | parser.changed_sizes(args))
    rows = {
        str(n): results.get(str(n), functools.partial(measure, n, args), show=False)
        for n in args.experts
    }
    for experts, row in rows.items():
        print(f"{experts} experts: {row['used']:.0f} used, {row['recall']:.0%} predicted")
        for name in POLICIES[1:]:
            print(f"  {name:13}", *(f"{x:.2f}" for x in speed_ups(row, name)))
    draw(rows, args.out / "top_1_experts.png")


if __name__ == "__main__":
    main()
