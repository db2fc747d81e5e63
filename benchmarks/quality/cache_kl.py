"""Measures the KL divergence from the full, exact KV cache under quantisation and eviction.

    python -m benchmarks.quality.cache_kl MODEL prose.jsonl code.jsonl --out FILE \\
        --methods int8 int4 h2o learned:allocation=layer learned+int8 --ratio 8 --predictor DIR

Each file is a kind of text, and gives the first window of each of its first documents. All windows
are decoded in one batch, teacher-forced, from a prompt of one token. KL is in nats per token, with
its standard error over windows.

A method is a cache dtype, a policy, or POLICY+DTYPE. Each policy gets the largest budget whose
cache_bytes are at most 1/RATIO of the full cache's, both in float32. "Against bf16" is the
full cache's bytes in bfloat16 over the method's, counted as a bfloat16 model would have them.

--peers scores transformers' QuantizedCache too. It needs the packages optimum-quanto or hqq.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.methods import parse_method
from benchmarks.common.results import Results
from benchmarks.common.texts import first_windows
from kvlab.cli.output import print_table
from kvlab.configs.cache_dtypes import CACHE_DTYPES
from kvlab.configs.fields import check_counts
from kvlab.eval.frontier.solving import peak_bytes, sized_as_bf16, with_largest_budget
from kvlab.eval.windows import mean_per_token, reference_of, score_windows
from kvlab.inference.engine import Engine
from kvlab.inference.scoring import Reference
from kvlab.io.files import digest
from kvlab.retention import Policy
from kvlab.retention.by_name import describe, former_identity

# quanto has no 8 bits. HQQ packs 4 bits only for an even number of KV heads.
PEERS = ["quanto-4", "hqq-4", "hqq-8"]
Row = dict[str, Any]


def by_kind(row: Row, count: int, context: int) -> list[str]:
    """Formats the KL of each kind's first `count` windows, and then that of all kinds together."""
    kinds = [sums[:count] for sums in row["kl"].values()]
    every = [x for sums in kinds for x in sums]
    means = (mean_per_token(x, [context - 1] * len(x)) for x in [*kinds, every])
    return [f"{kl:.3g}" + ("" if error is None else f" ± {error:.2g}") for kl, error in means]


def print_rows(rows: Mapping[str, Row], full: Row, count: int, context: int) -> None:
    def cells(method: str, row: Row) -> list[str]:
        size, budget = row.get("cache_bytes"), row.get("budget")
        return [
            method,
            f"{budget:,}" if budget else "",
            f"{size:,}" if size else "",
            f"{full['cache_bytes'] / size:.2f}" if size else "",
            f"{full['bf16_bytes'] / row['bf16_bytes']:.2f}",
            *by_kind(row, count, context),
        ]

    kinds = list(next(iter(rows.values()))["kl"])
    print(f"KL over {count} windows of each kind, {count * len(kinds) * (context - 1):,} tokens:")
    headings = ["Method", "Budget", "cache_bytes", "Ratio", "Against bf16", *kinds, "All"]
    print_table(headings, [cells(*x) for x in rows.items()])


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--ratio", type=float, default=8, help="For policies. Default: 8.")
    parser.add_argument("--predictor", help="The folder for the policies that take one.")
    parser.add_argument("--peers", nargs="+", default=[], choices=PEERS, help="BACKEND-BITS.")
    parser.add_argument("--peer-windows", type=int, help="Of each kind. Default: --windows.")
    parser.add_size("--methods", list(CACHE_DTYPES), "What to score.", nargs="*")
    parser.add_size("--context", 1024, "Tokens in a window.")
    parser.add_size("--windows", 6, "Windows of each kind.")
    args = parser.parse_args()
    check_counts(2, context=args.context)
    check_counts(windows=args.windows, peer_windows=args.peer_windows)
    if not (args.ratio >= 1 and (args.methods or args.peers)):
        parser.error("Give a --ratio of at least 1, and some --methods or --peers.")
    fed = args.context - 1
    methods = {x: parse_method(x, fed, args.predictor) for x in args.methods}
    model = kvlab.load(args.model, "float32")
    model.check_length(args.context)
    in_bf16 = sized_as_bf16(model)
    kinds = first_windows(model.require_tokenizer(), args.texts, args.context, args.windows)
    windows = np.concatenate(list(kinds.values()))
    lengths = np.full(len(windows), args.context, np.int32)
    settings = {"model": model.fingerprint(), "context": args.context, "kinds": list(kinds)}
    results = Results(args.out, settings | {"windows": digest(windows.tolist())})
    full = {"cache_bytes": peak_bytes(model, None, None, fed, 1)}
    full["bf16_bytes"] = peak_bytes(in_bf16, None, None, fed, 1)
    results.get("full", lambda: full, show=False)

    @functools.cache
    def reference() -> Reference:
        return reference_of(model, windows, lengths)

    def score(policy: Policy | None, dtype: str | None) -> Row:
        policy = policy and with_largest_budget(
            model, policy, dtype, fed, 1, full["cache_bytes"] / args.ratio
        )
        engine = Engine.of(model, policy=policy, cache_dtype=dtype)
        found = score_windows(engine, windows, lengths, reference())
        return describe(policy) | {
            "cache_dtype": dtype,
            "cache_bytes": found.usage.cache_bytes,
            "bf16_bytes": peak_bytes(in_bf16, policy, dtype, fed, 1),
            "kl": dict(zip(kinds, np.reshape(found.kl, (len(kinds), -1)).tolist(), strict=True)),
        }

    rows = {}
    for method, (policy, dtype) in methods.items():
        name = f"{method} at {args.ratio:g} {digest(former_identity(policy))}" if policy else method
        rows[method] = results.get(name, functools.partial(score, policy, dtype), show=False)
        print(f"{method}: {by_kind(rows[method], args.windows, args.context)[-1]}", flush=True)
    count = min(args.peer_windows or args.windows, args.windows)
    if rows and not (args.peers and count == args.windows):
        print_rows(rows, full, args.windows, args.context)
    if args.peers:
        from benchmarks.quality.quantised_peer import score_peers

        subset = {kind: x[:count] for kind, x in kinds.items()}
        rows |= score_peers(args.model, args.peers, subset, results)
        print_rows(rows, full, count, args.context)


if __name__ == "__main__":
    main()
