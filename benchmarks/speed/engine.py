"""Times continuous batching against fixed batches, in kvlab and in transformers.

    python -m benchmarks.speed.engine HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

Prompts are random tokens, decoding is greedy, and stop tokens are ignored, so every contender
does the stated work. Each runs once, after a warm-up that compiles its programs.
"""

import functools
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.ratios import draw, print_speed_ups
from benchmarks.common.results import Results
from kvlab.model.decoder import Decoder

PROMPT_TOKENS = 24


def random_prompts(model: Decoder, count: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(model.config.vocab_size, size=(count, length))


def generate(model: Decoder, prompts: Any, **options: Any) -> Any:
    greedy: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
    return kvlab.generate(model, prompts, **greedy | options)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def equal_share(found: Any, expected: Any) -> float:
    """Returns the share of answers with the same tokens. A near tie can split two sound runs."""
    share = float(np.mean([x.tokens == y.tokens for x, y in zip(found, expected, strict=True)]))
    if share < 0.5:
        raise SystemExit(f"Only {share:.0%} of the answers agree, so the times do not compare.")
    return share


def continuous_batching(model: Decoder, peer: Any, count: int, rows: int, longest: int) -> Any:
    """The answers' lengths are evenly spaced on a log scale over a factor of 32, and shuffled."""
    prompts, lengths = (
        random_prompts(model, count, PROMPT_TOKENS),
        np.geomspace(longest / 32, longest, count),
    )
    limits = np.random.default_rng(0).permutation(np.ceil(lengths.round(6)).astype(int))
    batches = [np.s_[first : first + rows] for first in range(0, count, rows)]

    def run(parts: list[Any], **options: Any) -> list[Any]:
        each = (
            generate(model, prompts[x], max_new_tokens=limits[x], batch_size=rows, **options)
            for x in parts
        )
        return [output for result in each for output in result.outputs]

    def run_peer(most: int) -> None:
        for part in batches:
            tokens, new = torch.tensor(prompts[part]), min(int(limits[part].max()), most)
            lengths = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
            peer.generate(
                tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths
            )

    seconds, outputs = {}, []
    ways: dict[str, list[Any]] = {"continuous": [np.s_[:]], "fixed batches": batches}
    for name, parts in ways.items():
        run(parts, stop=list(string.printable))  # the same shapes, and each row ends at once
        seconds[name], found = timed(functools.partial(run, parts))
        outputs.append(found)
    run_peer(1)
    seconds["transformers"] = timed(functools.partial(run_peer, longest))[0]
    return {"seconds": seconds, "tokens": int(limits.sum()), "equal": equal_share(*outputs)}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--prompts", 64, "Prompts for continuous batching.")
    parser.add_size("--rows", 8, "Rows that decode at once.")
    parser.add_size("--longest", 512, "Tokens in the longest answer.")
    args = parser.parse_args()
    settings = {"model": args.model} | parser.changed_sizes(args)
    results = Results(args.out / "engine.json", settings, ["transformers", "torch"])
    model = kvlab.load(args.model, "float32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    sizes = args.prompts, args.rows, args.longest
    results.get("Skewed answers", lambda: continuous_batching(model, peer, *sizes))
    print_speed_ups(results)
    draw(results)


if __name__ == "__main__":
    main()
