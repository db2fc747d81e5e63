"""Times a decode step under eviction policies and quantised caches, against the full cache.

    python -m benchmarks.speed.policy_speed HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

The caches start full of random numbers, and each timing covers a whole cycle of evictions. DynTS's
predictor is untrained, which does not change its cost. The method `learned` needs --predictor.
A method such as learned+lean4@430 has a budget of its own.
"""

import functools
from pathlib import Path
from typing import Any

from flax import nnx

import kvlab
from benchmarks.common.decoder_state import PROMPT_TOKENS, Decoding, per_step
from benchmarks.common.flags import Parser
from benchmarks.common.methods import parse_method
from benchmarks.common.ratios import draw, print_speed_ups
from benchmarks.common.results import Results
from benchmarks.common.timing import peak_rates
from kvlab.model.decoder import Decoder
from kvlab.retention.policies.predictor import Predictor

ROUNDS = 5
METHODS = ["streaming", "h2o", "snapkv", "rkv", "dynts", "int8", "k8v4", "int4"]


def against_full(model: Decoder, args: Any, peaks: dict[str, float]) -> dict[str, Any]:
    """Returns a decode step's seconds and roofline, for each method and for the full cache."""
    runs, sizes = {}, (model, args.batch, args.context)
    for name in args.methods:
        if name == "dynts":
            predictor = Predictor(model.config.width, model.fingerprint(), "</think>", nnx.Rngs(0))
            dynts = kvlab.DynTS(budget=args.budget, predictor=predictor)
            runs[name] = Decoding(*sizes, (args.budget - PROMPT_TOKENS) * 2 // 5, ROUNDS + 1, dynts)
        else:
            method, _, budget = name.partition("@")
            policy, dtype = parse_method(method, int(budget or args.budget), args.predictor)
            cycle = max(policy.at_once or 1, 16) if policy else 5
            runs[name] = Decoding(*sizes, cycle, ROUNDS + 1, policy, dtype)
    runs["full"] = Decoding(*sizes, 5, ROUNDS + 1)
    rooflines = {name: run.roofline(peaks) for name, run in runs.items()}
    return {"seconds": per_step(runs, ROUNDS), "floors": rooflines}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--predictor", help="The folder that kvlab train-policy wrote.")
    parser.add_size("--methods", METHODS, "Each a policy, a cache dtype, or POLICY+DTYPE.")
    parser.add_size("--batch", 8, "The batch size.")
    parser.add_size("--context", 4096, "Tokens in the full KV cache.")
    parser.add_size("--budget", 512, "Tokens in each policy's KV cache.")
    args = parser.parse_args()
    if not 2 * PROMPT_TOKENS <= args.budget <= args.context:
        parser.error(f"--budget must be between {2 * PROMPT_TOKENS} and --context")
    results = Results(
        args.out / "policy_speed.json", {"model": args.model} | parser.changed_sizes(args)
    )
    model = kvlab.load(args.model)
    peaks = results.get("ceilings", lambda: peak_rates(model.dtype))
    results.get(f"Batch {args.batch}", functools.partial(against_full, model, args, peaks))
    print_speed_ups(results)
    draw(results)


if __name__ == "__main__":
    main()
