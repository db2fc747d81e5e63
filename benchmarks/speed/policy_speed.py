"""Times a decode step under each KV cache eviction policy, against the full cache.

    python -m benchmarks.speed.policy_speed HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

The caches start full of random numbers, and each timing covers a whole cycle of evictions. DynTS's
predictor is untrained, which does not change its cost.
"""

import functools
from pathlib import Path
from typing import Any

from flax import nnx

import kvlab
from benchmarks.common.decoder_state import PROMPT_TOKENS, Decoding, per_step
from benchmarks.common.flags import Parser
from benchmarks.common.ratios import draw
from benchmarks.common.results import Results
from benchmarks.common.timing import peak_rates, time_interleaved
from kvlab.model.decoder import Decoder
from kvlab.retention.policies.predictor import Predictor

ROUNDS = 3


def against_full(
    model: Decoder, batch: int, context: int, budget: int, peaks: dict[str, float]
) -> dict[str, Any]:
    """Returns a decode step's seconds and roofline, for each policy and for the full cache."""
    predictor = Predictor(model.config.width, model.fingerprint(), "</think>", nnx.Rngs(0))
    # Steps from one eviction to the next, with the policies' default settings.
    interval, dynts_interval = min(budget // 8, 128), (budget - PROMPT_TOKENS) * 2 // 5
    cycles = [
        (kvlab.StreamingLLM(budget=budget), 16),
        (kvlab.H2O(budget=budget), 16),
        (kvlab.SnapKV(budget=budget), interval),
        (kvlab.RKV(budget=budget), interval),
        (kvlab.DynTS(budget=budget, predictor=predictor), dynts_interval),
    ]
    runs = {x.name: Decoding(model, batch, context, steps, ROUNDS + 1, x) for x, steps in cycles}
    runs["full"] = Decoding(model, batch, context, 15, ROUNDS + 1)
    rooflines = {name: run.roofline(peaks) for name, run in runs.items()}
    return {"seconds": per_step(runs, ROUNDS), "floors": rooflines}


def length_scaling(model: Decoder, batch: int, context: int, budget: int) -> dict[str, Any]:
    """Times 8 and 80 decode steps under H2O, starting from a cache that fills the budget."""
    policy = kvlab.H2O(budget=budget)
    runs = {f"{n} tokens": Decoding(model, batch, context, n, 2, policy) for n in (8, 80)}
    return {"seconds_by_length": time_interleaved(runs, 1, 0)}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--batch", 8, "The batch size.")
    parser.add_size("--context", 4096, "Tokens in the full KV cache.")
    parser.add_size("--budget", 512, "Tokens in each policy's KV cache.")
    args = parser.parse_args()
    if not 2 * PROMPT_TOKENS <= args.budget <= args.context:
        parser.error(f"--budget must be between {2 * PROMPT_TOKENS} and --context")
    sizes = args.batch, args.context, args.budget
    results = Results(
        args.out / "policy_speed.json", {"model": args.model} | parser.changed_sizes(args)
    )
    model = kvlab.load(args.model)
    peaks = results.get("ceilings", lambda: peak_rates(model.dtype))
    results.get(f"Batch {args.batch}", functools.partial(against_full, model, *sizes, peaks))
    results.get("Ten times the tokens", functools.partial(length_scaling, model, *sizes))
    draw(results)


if __name__ == "__main__":
    main()
