"""Measures `speculative`: the tokens that a check gains, and its speed against plain decoding.

    python -m benchmarks.speed.speculative MODEL prose.jsonl --out DIR

Each row is the start of a document of its own. To copy, it is followed by 48 tokens from its
middle. For free text it just goes on, with a repetition penalty so that it does not loop.
"Repeats" is the share of an answer's 4-grams that occur earlier in it or in its document.

  gain   Tokens per check with drafts of 8, greedy and sampled, and the bytes with a host cache
  long   Tokens per second over plain decoding's, for long rows with the full cache on the device
  short  The same for one short row, by the time of the whole call
"""

import functools
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.common.texts import first_windows
from kvlab.inference.engine import Engine
from kvlab.model.cache import Cache, record_of, recorded

CUE, ROUNDS = 48, 3  # tokens after the document; timings of each way
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
TASKS: dict[str, dict[str, Any]] = {
    "copying": GREEDY,
    "free": GREEDY | {"repetition_penalty": 1.3},
    "sampled": GREEDY | {"temperature": 0.7, "top_k": 50},
}


class Rows:
    """Documents that are read once, as a cache for `speculative` and as a plain one."""

    def __init__(self, model: Any, args: Any, count: int, length: int, **settings: Any) -> None:
        (self.rows,) = first_windows(model.tokenizer, [args.texts], length, count).values()
        self.model, self.answer = model, args.answer
        policy = kvlab.Speculative(budget=args.share, **settings)
        self.cache = Engine.of(model, policy=policy).prefill([*self.rows[:, :-CUE]]).cache

    def under(self, policy: Any) -> Cache:
        layers = tuple(x if policy else replace(x, stats={}) for x in self.cache.layers)
        cache = replace(self.cache, layers=layers, spec=Engine.of(self.model, policy=policy).spec)
        return recorded(cache, record_of(self.cache))

    def ask(self, task: str, cache: Cache) -> Any:
        start = self.rows.shape[1] // 2 if task == "copying" else self.rows.shape[1] - CUE
        cues = self.rows[:, start : start + CUE]
        options: dict[str, Any] = TASKS[task] | {"cache": cache, "max_new_tokens": self.answer}
        return kvlab.generate(self.model, cues, **options)

    def repeats(self, result: Any) -> float:
        found = []
        for row, output in zip(self.rows.tolist(), result.outputs, strict=True):
            text = row + output.tokens
            grams = [tuple(text[n : n + 4]) for n in range(len(text) - 3)]
            found += [x in grams[:n] for n, x in enumerate(grams) if n >= len(row)]
        return float(np.mean(found))


def gain(model: Any, args: Any) -> dict[str, Any]:
    rows, figures = Rows(model, args, args.rows, args.context, adapt=False), {}
    for task in TASKS:
        result = rows.ask(task, rows.cache)
        figures[task] = {"gain": result.tokens_per_check, "repeats": rows.repeats(result)}
    policy = kvlab.Speculative(budget=args.share, full_cache="host")
    ask = functools.partial(kvlab.generate, model, rows.rows[:1], max_new_tokens=args.answer)
    on_host, plain = ask(policy=policy, **GREEDY), ask(**GREEDY)
    host = {"bytes": on_host.cache_bytes / plain.cache_bytes}
    host["speed"] = (on_host.decode_tokens_per_s or 0) / (plain.decode_tokens_per_s or 1)
    return figures | {"host": host | {"same": on_host.outputs == plain.outputs}}


def long(model: Any, args: Any) -> dict[str, Any]:
    rows, figures = Rows(model, args, args.rows, args.long, full_cache="device"), {}
    for task in ("copying", "free"):
        plain = rows.ask(task, rows.under(None))
        figures[task] = {"tokens_per_s": plain.decode_tokens_per_s, "repeats": rows.repeats(plain)}
        for name, adapt in {"adapting": True, "always drafting": False}.items():
            policy = kvlab.Speculative(budget=args.share, full_cache="device", adapt=adapt)
            ours = rows.ask(task, rows.under(policy))
            figures[task][name] = {
                "speed_up": ours.decode_tokens_per_s / plain.decode_tokens_per_s,
                "gain": ours.tokens_per_check,
                "same": ours.outputs == plain.outputs,
            }
    return figures


def short(model: Any, args: Any) -> dict[str, Any]:
    (row,) = first_windows(model.tokenizer, [args.texts], args.short, 1).values()

    def seconds(policy: Any) -> float:
        started = time.perf_counter()
        kvlab.generate(model, row, policy=policy, max_new_tokens=args.answer, **GREEDY)
        return time.perf_counter() - started

    ways = kvlab.Speculative(budget=args.share), None
    ours, plain = np.median([[*map(seconds, ways)] for _ in range(ROUNDS + 1)][1:], axis=0)
    return {"speed_up": float(plain / ours), "seconds": [float(ours), float(plain)]}


PARTS = {x.__name__: x for x in (gain, long, short)}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_size("--share", 1 / 32, "The small cache's share of the tokens.")
    parser.add_size("--rows", 8, "Rows, for gain and long.")
    parser.add_size("--context", 2048, "Tokens in a row, for gain.")
    parser.add_size("--long", 7500, "Tokens in a long row.")
    parser.add_size("--short", 200, "Tokens in the short row.")
    parser.add_size("--answer", 128, "New tokens in each row.")
    args = parser.parse_args()
    model = kvlab.load(args.model, "float32")
    settings = {"model": args.model, "texts": args.texts.name} | parser.changed_sizes(args)
    results = Results(args.out / "speculative.json", settings)
    for name in args.parts:
        results.get(name, functools.partial(PARTS[name], model, args))


if __name__ == "__main__":
    main()
