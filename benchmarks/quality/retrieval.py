"""Counts the answers that a small cache keeps, on documents with facts hidden in them.

    python -m benchmarks.quality.retrieval MODEL prose.jsonl --out DIR

Each document is the start of one in the file, with the facts that `kvlab frontier` hides between
its sentences. It is read once, and each fact is then asked for with the start of its
statement, or with --chat by a question in the chat template. An answer is right if it holds the
whole fact. "Kept" is the share of the full cache's right answers that a method also gets right,
with a 95% interval.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.methods import parse_method
from benchmarks.common.results import Results
from benchmarks.common.texts import first_windows
from kvlab.cli.output import print_table
from kvlab.eval.facts import KINDS, Document, documents_with_facts
from kvlab.eval.reasoning_results import wilson_interval


def answered(model: Any, args: Any, document: Document, method: str) -> dict[str, Any]:
    policy, dtype = (
        (None, None) if method == "full" else parse_method(method, args.share, args.predictor)
    )
    text = model.tokenizer.decode(document.tokens.tolist()) + "\n\n"  # or a question would run on
    facts = [x.fact for x in document.questions]
    options: dict[str, Any] = {"policy": policy, "cache_dtype": dtype, "temperature": 0}
    questions = [x.question if args.chat else f"{x.question}\n{x.start}" for x in facts]
    options["raw"] = not args.chat
    result = kvlab.generate(model, questions, document=text, max_new_tokens=args.answer, **options)
    texts = [x.text or "" for x in result.outputs]
    right = [x.answer.strip().lower() in y.lower() for x, y in zip(facts, texts, strict=True)]
    return {"right": right, "kinds": [x.kind for x in facts], "texts": texts} | {
        "cache_bytes": result.cache_bytes,
        "tokens_per_check": result.tokens_per_check,
    }


def cells(runs: list[dict[str, Any]], full: list[dict[str, Any]]) -> list[str]:
    right, kinds = (np.concatenate([x[key] for x in runs]) for key in ("right", "kinds"))
    wanted = np.concatenate([x["right"] for x in full])
    kept, count = int((right & wanted).sum()), max(int(wanted.sum()), 1)
    ratio = max(x["cache_bytes"] for x in full) / max(x["cache_bytes"] for x in runs)
    low, high = wilson_interval([kept / count], count)
    by_kind = [f"{(right & wanted)[kinds == x].sum()}" for x in KINDS]
    share = f"{kept / count:.0%} ({low:.0%} to {high:.0%})"
    return [f"{ratio:.1f}", f"{right.sum()} of {len(right)}", *by_kind, share]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--predictor", help="The folder for the policies that take one.")
    parser.add_argument("--methods", nargs="+", default=["retrieval+int8"], help="POLICY+DTYPE.")
    parser.add_argument("--chat", action="store_true", help="Asks without the answer's start.")
    parser.add_size("--share", 1 / 32, "The share of the document's tokens in the budget.")
    parser.add_size("--lengths", [2500, 7500], "Tokens in a document.")
    parser.add_size("--documents", 4, "Documents of each length.")
    parser.add_size("--answer", 32, "The most tokens in an answer.")
    args = parser.parse_args()
    model, rows = kvlab.load(args.model, "float32"), []
    settings = {
        "model": args.model,
        "texts": args.texts.name,
        "chat": args.chat,
    } | parser.changed_sizes(args)
    results, tokenizer = Results(args.out / "retrieval.json", settings), model.require_tokenizer()
    for length in args.lengths:
        (windows,) = first_windows(tokenizer, [args.texts], length, args.documents).values()
        runs: dict[str, list[Any]] = {x: [] for x in ("full", *args.methods)}
        for index, tokens in enumerate(windows):
            document = documents_with_facts(tokenizer, [tokens], 1, index)[0]
            for method, found in runs.items():
                measure = functools.partial(answered, model, args, document, method)
                found.append(results.get(f"{length} {index} {method}", measure, show=False))
        rows += [[f"{length:,}", method, *cells(x, runs["full"])] for method, x in runs.items()]
    print_table(["Tokens", "Method", "Ratio", "Right", *KINDS, "Kept"], rows)


if __name__ == "__main__":
    main()
