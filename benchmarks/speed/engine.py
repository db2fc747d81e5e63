"""Times continuous batching and chunked prefill, each against the plain way.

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

import jax
import numpy as np
import torch
import transformers

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.ratios import draw
from benchmarks.common.results import Results
from kvlab.inference.prompts import bucket
from kvlab.inference.runner import filled_bound
from kvlab.inference.step import compiled_step
from kvlab.model.decoder import Decoder

PROMPT_TOKENS, ANSWER_TOKENS = 24, 16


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


def chunked_prefill(model: Decoder, length: int, chunk: int) -> Any:
    """Memory is the compiler's scratch for the last piece, beside a cache of the same size."""
    prompt, seconds, scratch, outputs = random_prompts(model, 1, length), {}, {}, []
    cache = jax.eval_shape(lambda x: x.init_cache(1, bucket(length)), model)
    for name, size in {"chunks": chunk, "one piece": length}.items():
        piece = np.ones((1, size), np.int32)
        for bound in sorted({filled_bound(x, length) for x in range(0, length, size)}):
            compiled = compiled_step.lower(model, cache, piece, piece, True, bound).compile()
        scratch[name] = compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        run = functools.partial(generate, model, prompt, max_new_tokens=1, prefill_chunk=size)
        run()
        seconds[name], result = timed(run)
        outputs.append(result.outputs)
    return {"seconds": seconds, "scratch_bytes": scratch, "equal": equal_share(*outputs)}


def more_prompts(model: Decoder, rows: int) -> Any:
    seconds, cache_bytes = {}, {}
    for count in (rows, rows, 10 * rows):  # the first compiles
        prompts = random_prompts(model, count, PROMPT_TOKENS)
        run = functools.partial(
            generate, model, prompts, max_new_tokens=ANSWER_TOKENS, batch_size=rows
        )
        seconds[f"{count} prompts"], result = timed(run)
        cache_bytes[f"{count} prompts"] = result.peak_cache_bytes
    return {"seconds_by_count": seconds, "peak_cache_bytes": cache_bytes}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--prompts", 64, "Prompts for continuous batching.")
    parser.add_size("--rows", 8, "Rows that decode at once.")
    parser.add_size("--longest", 512, "Tokens in the longest answer.")
    parser.add_size("--prefill", 8192, "Tokens in the long prompt; a power of two.")
    parser.add_size("--chunk", 512, "Tokens in each of its chunks.")
    args = parser.parse_args()
    settings = {"model": args.model} | parser.changed_sizes(args)
    results = Results(args.out / "engine.json", settings, ["transformers", "torch"])
    model = kvlab.load(args.model, "float32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    results.get("Prefill", lambda: chunked_prefill(model, args.prefill, args.chunk))
    results.get("Ten times the prompts", lambda: more_prompts(model, args.rows))
    sizes = args.prompts, args.rows, args.longest
    results.get("Skewed answers", lambda: continuous_batching(model, peer, *sizes))
    draw(results)


if __name__ == "__main__":
    main()
