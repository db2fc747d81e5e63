"""Decoding under each policy with a budget of 512, against the full cache at 4,096 tokens.

    python -m benchmarks.speed.policy_speed HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

Caches start full of random numbers, and each timing covers a whole cycle of evictions. DynTS's
predictor is untrained, which costs the same.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

from flax import nnx

import kvlab
from benchmarks.common.decoder_state import Decoding, per_step
from benchmarks.common.ratios import draw
from benchmarks.common.results import Results
from benchmarks.common.timing import ceilings, in_turns
from kvlab.model.decoder import Decoder
from kvlab.retention.policies.predictor import Predictor

BATCH, CONTEXT, BUDGET, ROUNDS = 8, 4096, 512, 3


def against_full(model: Decoder, limits: dict[str, float]) -> dict[str, Any]:
    predictor = Predictor(model.config.width, model.fingerprint(), "</think>", nnx.Rngs(0))
    cycles = [
        (kvlab.StreamingLLM(budget=BUDGET), 16),
        (kvlab.H2O(budget=BUDGET), 16),
        (kvlab.SnapKV(budget=BUDGET), 64),
        (kvlab.RKV(budget=BUDGET), 64),
        (kvlab.DynTS(budget=BUDGET, predictor=predictor), 192),
    ]
    runs = {x.name: Decoding(model, BATCH, CONTEXT, steps, ROUNDS + 1, x) for x, steps in cycles}
    runs["full"] = Decoding(model, BATCH, CONTEXT, 15, ROUNDS + 1)
    floors = {name: run.floors(limits) for name, run in runs.items()}
    return {"seconds": per_step(runs, ROUNDS), "floors": floors}


def ten_times(model: Decoder) -> dict[str, Any]:
    """Under H2O, from a full budget."""
    policy = kvlab.H2O(budget=BUDGET)
    runs = {f"{n} tokens": Decoding(model, BATCH, CONTEXT, n, 2, policy) for n in (8, 80)}
    return {"seconds_by_length": in_turns(runs, 1, 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    results = Results(args.out / "policy_speed.json", {"model": args.model})
    model = kvlab.load(args.model)
    limits = results.get("ceilings", lambda: ceilings(model.dtype))
    results.get("Batch 8", functools.partial(against_full, model, limits))
    results.get("Ten times the tokens", functools.partial(ten_times, model))
    draw(results)


if __name__ == "__main__":
    main()
