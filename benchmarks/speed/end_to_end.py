"""Measures whether a smaller KV cache saves memory and time from end to end. Each part is a ratio.

    python -m benchmarks.speed.end_to_end MODEL --predictor DIR --out DIR

The cache is the learned policy's in int8, at --share of the tokens.
Every measurement has a new process without a compilation cache. Reading memory needs Linux.

  answers    Questions on a document against transformers, which asks them one at a time of a reused
             full cache: with imports and loading, in the first call, and in the second
  prefill    Prefill's peak cache, and the process's added peak memory, over the full bf16 cache
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.processes import in_new_process, resident_bytes

TEXT = "\n".join(text for _, text in sorted(topics.items()))  # Python's language reference
Figures = dict[str, Any]


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def passages(encode: Callable[[str], Any], lengths: Any) -> list[list[int]]:
    """Returns consecutive passages of the text, with these numbers of tokens."""
    tokens = np.array(encode(TEXT[: 8 * sum(lengths)]))
    return [x.tolist() for x in np.split(tokens, np.cumsum(lengths))[:-1]]


def document_and_questions(encode: Callable[[str], Any], args: Any, count: int) -> Any:
    document, *questions = passages(encode, [args.document, *(12 + n % 12 for n in range(count))])
    return document, questions


def learned(args: Any, tokens: int) -> dict[str, Any]:
    policy = kvlab.Learned(budget=round(args.share * tokens), predictor=args.predictor)
    return {"policy": policy, "cache_dtype": "int8"}


def generator(model: Any, args: Any, **options: Any) -> Callable[..., Any]:
    greedy: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
    return functools.partial(kvlab.generate, model, max_new_tokens=args.answer, **greedy | options)


def answers_by_kvlab(args: Any) -> list[float]:
    model = kvlab.load(args.model, "float32")
    document, questions = document_and_questions(model.require_tokenizer().encode, args, args.asked)
    ask = generator(model, args, document=document, **learned(args, args.document))
    return [timed(lambda: ask(questions)) for _ in range(2)]


def answers_by_transformers(args: Any) -> list[float]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    encode = transformers.AutoTokenizer.from_pretrained(args.model).encode
    document, questions = document_and_questions(encode, args, args.asked)

    @torch.inference_mode()
    def ask() -> None:
        cache = model(torch.tensor([document]), logits_to_keep=1).past_key_values
        for question in questions:
            tokens = torch.tensor([question])
            for _ in range(args.answer):
                tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            cache.crop(len(document) - cache.get_seq_length())

    return [timed(ask) for _ in range(2)]


def answers(args: Any) -> Figures:
    seconds = {}
    for name, work in {"kvlab": answers_by_kvlab, "transformers": answers_by_transformers}.items():
        started = time.perf_counter()
        cold, warm = in_new_process(work, args)
        process = time.perf_counter() - started - warm
        seconds[name] = {"process": process, "cold": cold, "warm": warm}
    ours, theirs = seconds.values()
    return {x: ours[x] / theirs[x] for x in ours} | {"seconds": seconds}


def prefill(args: Any) -> Figures:
    model = kvlab.load(args.model, "float32")
    prompts = passages(model.require_tokenizer().encode, [args.prompt] * args.rows)
    full = kvlab.model_size(model.config, cache_dtype="bfloat16").cache_bytes_per_token
    full *= args.prompt * args.rows
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    idle = resident_bytes("VmRSS")
    result = generator(model, args, **learned(args, args.prompt))(prompts, max_new_tokens=1)
    peaks = {"cache": result.prefill_cache_bytes, "process": resident_bytes("VmHWM") - idle}
    return {x: size / full for x, size in peaks.items()} | {"bytes": peaks | {"full": full}}


PARTS = {x.__name__: x for x in (answers, prefill)}


def main() -> None:
    from benchmarks.common.results import Results  # it imports JAX, which no timed peer should

    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--predictor", required=True, help="A folder from kvlab train-policy.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_size("--share", 1 / 16, "The share of the tokens that the policy keeps.")
    parser.add_size("--document", 2500, "Tokens in the document.")
    parser.add_size("--asked", 12, "Questions, against transformers.")
    parser.add_size("--answer", 16, "Tokens in each answer.")
    parser.add_size("--prompt", 8000, "Tokens in each row, for prefill.")
    parser.add_size("--rows", 8, "Rows, for prefill.")
    args = parser.parse_args()
    settings = {"model": args.model} | parser.changed_sizes(args)
    results = Results(args.out / "end_to_end.json", settings)
    with mock.patch.dict(os.environ, JAX_ENABLE_COMPILATION_CACHE="false"):
        for name in args.parts:
            measure = functools.partial(PARTS[name], args)
            if name == "prefill":  # the other starts its own processes
                measure = functools.partial(in_new_process, measure)
            results.get(name, measure)


if __name__ == "__main__":
    main()
