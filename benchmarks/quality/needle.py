"""Scores eviction policies, quantised caches and kvpress on the same recall problems.

    python -m benchmarks.quality.needle HuggingFaceTB/SmolLM2-135M-Instruct --out FOLDER

Each context is compressed before its question is read. A policy gets the largest budget at which
its `cache_bytes`, statistics included, are within --share of the full cache's. A press of kvpress
keeps that share of the context's tokens, and the question and the answer on top. The full and the
quantised caches also quote a passage. Running it again adds the rows that are missing.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.methods import parse_method
from benchmarks.common.side_by_side import run_all
from benchmarks.kernels.peers import installed
from kvlab.configs.cache_dtypes import CACHE_DTYPES
from kvlab.configs.sections import DataConfig
from kvlab.data import ruler
from kvlab.data.ruler import Haystack
from kvlab.data.sources import find_source
from kvlab.eval.frontier.solving import peak_bytes, with_largest_budget
from kvlab.eval.recall_prompts import RecallPrompt, answer_prompts, make_prompt
from kvlab.inference.engine import Engine
from kvlab.io.files import digest
from kvlab.model.cache_spec import check_policy
from kvlab.model.decoder import Decoder
from kvlab.retention import Policy
from kvlab.retention.by_name import describe, former_identity

TASKS = ["needle", "needles-only"]
POLICIES = ["streaming", "h2o", "snapkv", "rkv", "keydiff"]

Row = dict[str, Any]


@functools.cache
def load(name: str) -> Decoder:
    return kvlab.load(name, "float32")


def with_kvlab(
    name: str,
    prompts: Sequence[RecallPrompt],
    policy: Policy | None = None,
    cache_dtype: str | None = None,
) -> Row:
    """Answers all the prompts in one batch, since each further shape would compile again."""
    lengths = [n for x in prompts for n in (x.context_length, len(x.tokens))]
    check_policy(model := load(name), policy, lengths)
    engine = Engine.of(model, policy=policy, cache_dtype=cache_dtype)
    result = answer_prompts(engine, prompts, agnostic=True)
    answers = [x.text for x in result.outputs]
    return {"answers": answers, "cache_bytes": result.cache_bytes, **describe(policy)}


def with_policy(args: argparse.Namespace, prompts: Sequence[RecallPrompt], text: str) -> Row:
    model, longest = load(args.model), max(len(x.tokens) for x in prompts)
    policy, dtype = parse_method(text, args.length, args.predictor)
    assert policy is not None
    most = args.share * peak_bytes(model, None, None, longest, longest)
    policy = with_largest_budget(
        model, policy, dtype, longest + max(x.max_new_tokens for x in prompts), longest, most
    )
    return with_kvlab(args.model, prompts, policy, dtype)


def with_kvpress(args: argparse.Namespace, prompts: Sequence[RecallPrompt]) -> dict[str, Row]:
    from benchmarks.common import presses

    model = load(args.model)
    return presses.answer_with_presses(
        presses.load(args.model), prompts, args.share, model.require_tokenizer(), model.stop_tokens
    )


def write_prompts(args: argparse.Namespace, task: str) -> list[RecallPrompt]:
    haystack = None
    # In real text, small models misquote even with a full cache, which would hide any other cause.
    if args.haystack and task in ruler.HAYSTACK_TASKS.keys() - {"quote"}:
        haystack = Haystack.read(find_source(args.haystack, DataConfig()), args.length)
    return [
        make_prompt(load(args.model), task, args.length, index, seed=args.seed, haystack=haystack)
        for index in range(args.samples)
    ]


def mean_and_error(scores: Sequence[float]) -> str:
    """Returns the mean and its standard error, in percent."""
    if not scores:
        return ""
    error = statistics.stdev(scores) / len(scores) ** 0.5
    return f"{100 * statistics.fmean(scores):.0f} ± {100 * error:.0f}"


def table(rows: dict[str, Row], prompts: dict[str, list[RecallPrompt]]) -> str:
    """Returns the scores as Markdown. The difference from the full cache is paired by problem."""
    problems = [(task, x.question) for task, own in prompts.items() for x in own]

    def scores(row: Row, *tasks: str) -> list[float]:
        answered = zip(problems, row["answers"], strict=False)  # the quotations come last
        return [question.score(x) for (task, question), x in answered if task in tasks]

    full, needles = rows["full"], [x for x in prompts if x != "quote"]
    lines = [["Cache", "Budget", "Bytes", *prompts, "All needles", "Minus full", "Same answers"]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        own = scores(row, *needles)
        same = sum(x == y for x, y in zip(row["answers"], full["answers"], strict=False))
        lines.append(
            [
                name,
                str(row.get("budget") or ""),
                f"{row['cache_bytes'] / full['cache_bytes']:.1%}",
                *(mean_and_error(scores(row, task)) for task in prompts),
                mean_and_error(own),
                mean_and_error([x - y for x, y in zip(own, scores(full, *needles), strict=True)]),
                f"{same} of {len(row['answers'])}",
            ]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def parse_flags() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--predictor", help="For the policies that take one.")
    parser.add_argument("--haystack", help="A text that replaces the filler around the needles.")
    parser.add_argument("--kvpress", action="store_true", help="Also scores kvpress's presses.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="Processes that run side by side.")
    needles = [x for x in ruler.TASKS if x.startswith("needle")]
    parser.add_size("--tasks", TASKS, "The needle tasks.", choices=needles)
    parser.add_size("--length", 512, "Tokens in a problem, with its answer.")
    parser.add_size("--samples", 8, "Problems of each task.")
    parser.add_size("--share", 0.25, "The share of the full cache that an eviction keeps.")
    parser.add_size("--policies", POLICIES, "Each as NAME[:KEY=VALUE][+DTYPE].", nargs="*")
    dtypes = list(CACHE_DTYPES)
    parser.add_size("--cache-dtypes", dtypes, "The quantised caches.", nargs="*", choices=dtypes)
    args = parser.parse_args()
    if args.samples < 2 or not 0 < args.share < 1 or "full" in args.policies:
        parser.error("give --samples of 2 or more, --share below 1, and --policies other than full")
    return args


def main() -> None:
    args = parse_flags()
    policies = {x: parse_method(x, args.length, args.predictor)[0] for x in args.policies}
    prompts = {task: write_prompts(args, task) for task in [*args.tasks, "quote"]}
    every = [x for own in prompts.values() for x in own]
    needles = every[: -args.samples]

    jobs: dict[str, Callable[[], Any]] = {"full": functools.partial(with_kvlab, args.model, every)}
    # With the hash in its key, a retrained predictor is scored again.
    keys = {text: f"{text} {digest(former_identity(x))}" for text, x in policies.items() if x}
    for text, key in keys.items():
        jobs[key] = functools.partial(with_policy, args, needles, text)
    if args.kvpress and installed("kvpress"):
        jobs["kvpress"] = functools.partial(with_kvpress, args, needles)
    for dtype in args.cache_dtypes:
        jobs[dtype] = functools.partial(with_kvlab, args.model, every, cache_dtype=dtype)
    names = ("model", "tasks", "length", "samples", "share", "seed", "haystack")
    settings = {x: getattr(args, x) for x in names}
    settings["tokens"] = digest([x.tokens.tolist() for x in every])
    results = run_all(jobs, args.workers, args.out / "needle.json", settings)

    keys = {"full": "full"} | keys | {x: x for x in args.cache_dtypes}
    rows = {name: results.rows[key] for name, key in keys.items()}
    if args.kvpress:
        rows |= {f"kvpress {x}": row for x, row in results.rows.get("kvpress", {}).items()}
    text = f"{table(rows, prompts)}\nScores are in percent; {results.hardware}.\n"
    results.path.with_suffix(".md").write_text(text, "utf-8")
    print(text)


if __name__ == "__main__":
    main()
