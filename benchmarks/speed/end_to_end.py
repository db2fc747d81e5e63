"""Measures whether a smaller KV cache saves memory and time from end to end. Each part is a ratio.

    python -m benchmarks.speed.end_to_end MODEL --predictor DIR --out DIR

The cache is the learned policy's in int8, at --share of the tokens, unless a part says otherwise.
Every measurement has a new process without a compilation cache. Reading memory needs Linux.

  answers    Questions on a document against transformers, which asks them one at a time of a reused
             full cache: with imports and loading, in the first call, and in the second
  prefill    Prefill's peak cache, and the process's added peak memory, over the full bf16 cache
  layers     The time to compile `generate`, for more layers over fewer, with unequal head budgets
  training   Three steps of training on four devices, with compiling, for more layers over fewer
  chat       The turns of a chat that compile, with the policy and with a full cache
  step       A decode step over StreamingLLM's in int8, at equal bytes
  questions  Whole prompts' time over that of questions on one document, and the questions' memory
             over one question's, with a full cache
"""

import dataclasses
import functools
import os
import tempfile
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
TIMED_PROMPTS, STEPS, ROUNDS = 2, 16, 7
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


def compile_seconds(args: Any, count: int) -> float:
    """Returns how much longer the first call takes than the second, for a random model."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Unequal(kvlab.KeyDiff):  # a scorer would fit only the model that it was trained for
        def budget_shares(self, model: Any) -> Any:
            return np.random.default_rng(0).uniform(0.5, 2, (count, model.config.gqa.num_kv_heads))

    model = kvlab.build(dataclasses.replace(kvlab.load(args.model).config, num_layers=count))
    ask = generator(model, args, policy=Unequal(budget=32, allocation="head"), cache_dtype="int8")
    first, second = (timed(lambda: ask([list(range(128))])) for _ in range(2))
    return first - second


def layers(args: Any) -> Figures:
    few, many = (in_new_process(compile_seconds, args, count) for count in args.layers)
    return {"ratio": many / few, "seconds": [few, many]}


def train(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text(TEXT, "utf-8")
        settings = {"attention": "lrkv", "num_layers": count}
        kvlab.fit("tiny", text, steps=3, settings=settings, out=Path(folder, "run"), progress=False)


def training(args: Any) -> Figures:
    with mock.patch.dict(os.environ, JAX_NUM_CPU_DEVICES="4"):
        few, many = (timed(functools.partial(in_new_process, train, n)) for n in args.trained)
    return {"ratio": many / few, "seconds": [few, many]}


def compiling_turns(args: Any, evicts: bool) -> int:
    import jax

    model, finished, compiled = kvlab.load(args.model, "float32"), list[Any](), set()

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.add(len(finished))

    prompts = [TEXT[200 * n :][: 40 + 37 * n % 120] for n in range(args.turns)]
    options = learned(args, args.document) if evicts else {}
    jax.monitoring.register_event_duration_secs_listener(listen)
    kvlab.chat(model, prompts, max_new_tokens=args.answer, on_turn=finished.append, **options)
    jax.monitoring.unregister_event_duration_listener(listen)
    if errors := [x.error for x in finished if x.error]:
        raise SystemExit(f"A turn was refused: {errors[0]}")
    return len(compiled - {args.turns})


def chat(args: Any) -> Figures:
    with_policy, full = (in_new_process(compiling_turns, args, x) for x in (True, False))
    return {"learned": with_policy, "full": full, "turns": args.turns}


def step(args: Any) -> Figures:
    from benchmarks.common.decoder_state import PROMPT_TOKENS, Decoding, per_step
    from kvlab.eval.frontier.solving import peak_bytes, with_largest_budget

    model, policy = kvlab.load(args.model, "float32"), learned(args, args.prompt)["policy"]
    sizes = "int8", args.prompt, PROMPT_TOKENS
    limit = peak_bytes(model, policy, *sizes)
    streaming = with_largest_budget(model, kvlab.StreamingLLM(budget=args.prompt), *sizes, limit)
    runs = {
        x.name: Decoding(model, args.rows, args.prompt, STEPS, ROUNDS + 1, x, "int8")
        for x in (policy, streaming)
    }
    seconds, budgets = per_step(runs, ROUNDS), [policy.budget, streaming.budget]
    return {"ratio": seconds["learned"] / seconds["streaming"], "budgets": budgets} | seconds


def questions(args: Any) -> Figures:
    """Whole prompts run two at a time, and only one such batch is timed."""
    model = kvlab.load(args.model, "float32")
    document, asked = document_and_questions(model.require_tokenizer().encode, args, args.shared)
    ask, full = generator(model, args, **learned(args, args.document)), generator(model, args)
    whole = [document + x for x in asked[:TIMED_PROMPTS]]
    ways = (lambda: ask(asked, document=document), lambda: ask(whole))
    shared, apart = ([timed(work) for _ in range(2)][1] for work in ways)  # the first compiles
    apart *= len(asked) / len(whole)
    many, one = (full(x, document=document).peak_cache_bytes for x in (asked, asked[:1]))
    return {"speed_up": apart / shared, "memory": many / one, "seconds": [shared, apart]}


PARTS = {x.__name__: x for x in (answers, prefill, layers, training, chat, step, questions)}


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
    parser.add_size("--shared", 16, "Questions, against whole prompts.")
    parser.add_size("--answer", 16, "Tokens in each answer.")
    parser.add_size("--prompt", 8000, "Tokens in each row, for prefill and step.")
    parser.add_size("--rows", 8, "Rows, for prefill and step.")
    parser.add_size("--layers", [5, 30], "The two numbers of layers to compile.", nargs=2)
    parser.add_size("--trained", [3, 30], "The two numbers of layers to train.", nargs=2)
    parser.add_size("--turns", 20, "Turns in the chat.")
    args = parser.parse_args()
    settings = {"model": args.model} | parser.changed_sizes(args)
    results = Results(args.out / "end_to_end.json", settings)
    with mock.patch.dict(os.environ, JAX_ENABLE_COMPILATION_CACHE="false"):
        for name in args.parts:
            measure = functools.partial(PARTS[name], args)
            is_single = name in ("prefill", "step", "questions")  # the others start processes
            results.get(name, functools.partial(in_new_process, measure) if is_single else measure)


if __name__ == "__main__":
    main()
