"""The LRKV paper's figure of head diversity, from six-head models that it trains.

    python -m benchmarks.head_diversity TEXT --out FOLDER [--workers 7]

Heads are half as wide as the paper's, and so are the ranks and MLA's latent.
"""

import argparse
from pathlib import Path
from typing import Any

import kvlab
from benchmarks.results import Results
from benchmarks.side_by_side import run_all

SETTINGS = {
    **{"context": 256, "num_layers": 6, "width": 384, "num_heads": 6, "head_dim": 64},
    **{"mlp_width": 1536, "gqa.num_kv_heads": 3, "mla.latent": 64, "mla.rope_dim": 32},
    **{"train.batch_size": 64, "train.muon_learning_rate": 0.02, "train.learning_rate": 0.003},
    **{"train.warmup_steps": 50, "train.val_every": 200, "train.val_tokens": 262144},
}


def lrkv(rank: int) -> dict[str, Any]:
    return {"attention": "lrkv", "lrkv.key_rank": rank, "lrkv.value_rank": rank}


IN_FIGURE = {"mha": {"attention": "mha"}, "lrkv-8": lrkv(8), "lrkv-32": lrkv(32)}
IN_FIGURE |= {name: {"attention": name} for name in ("mqa", "mla", "gqa")}
MODELS = IN_FIGURE | {"lrkv-8-learned": lrkv(8) | {"train.learn_ranks": True}}


def train(name: str, data: str, steps: int, out: Path) -> dict[str, Any]:
    run = kvlab.fit("tiny", data, steps=steps, settings=SETTINGS | MODELS[name], out=out / name)
    return {"val_loss": run.val_loss, "params": run.params, "ranks": run.model.config.lrkv_ranks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    rows = run_all(train, [(x, args.data, args.steps, args.out) for x in MODELS], args.workers)
    results = Results(args.out / "training.json", {"steps": args.steps})
    for name, row in zip(MODELS, rows, strict=True):
        results.get(name, row.copy)
    models = {name: args.out / name for name in IN_FIGURE}
    kvlab.pca(models, data=args.data, dtype="float32", out=args.out / "pca")


if __name__ == "__main__":
    main()
