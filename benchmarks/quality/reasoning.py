"""Compares DynTS with other eviction policies on GSM8K, and diagnoses it with its true labels.

    python -m benchmarks.quality.reasoning --data FOLDER --out runs/dynts

FOLDER holds gsm8k_train.jsonl and gsm8k_test.jsonl. Every policy keeps the prompt, has `--budget`
slots beyond it, and answers the same test problems greedily. It is also fed the full cache's own
answers, for a KL divergence of the thinking and of the boxed answer. Differences have paired 95%
intervals. The training file trains DynTS's predictor and the learned policy's scorer. The same
command resumes, also with more `--problems` or other policies.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.quality import kept_tokens
from benchmarks.quality.gsm8k_solutions import solutions
from benchmarks.quality.true_labels import Divergences, GivenRatings, Traces
from kvlab.eval.reasoning_results import Score, paired_interval
from kvlab.io import files
from kvlab.io.records import read_rows
from kvlab.model.decoder import Decoder
from kvlab.problems.prompt_fields import fill_template
from kvlab.report import plots
from kvlab.retention import Policy
from kvlab.retention.by_name import make_policy
from kvlab.retention.policies.dynts import answer_start, automaton
from kvlab.train.tasks.dynts.labels import LabelledTrace

# Granite's chat format. Its own system prompt is long and holds the date, so this one is shorter.
_USER, _REPLY = "<|start_of_role|>user<|end_of_role|>", "<|start_of_role|>assistant<|end_of_role|>"
TEMPLATE = (
    "<|start_of_role|>system<|end_of_role|>You are a helpful AI assistant.<|end_of_text|>\n"
    + _USER
    + "{question}\nReason step by step, and put your final answer within \\boxed{{}}."
    + f"<|end_of_text|>\n{_REPLY}"
)
TRAINING_TEMPLATE = f"{_USER}{{question}}<|end_of_text|>\n{_REPLY}"
MARKER = "\\boxed"
AS_WRITTEN: dict[str, Any] = {"raw": True, "instruction": ""}
TUNING_PROBLEMS = 20  # the first training problems, which nothing is trained on
DYNTS = ("decay", "dynts")
POLICIES = {
    "full": "Full cache",
    "streaming": "StreamingLLM",
    "decay": "DynTS, tuned",
    "dynts": "DynTS",
    "h2o": "H2O",
    "snapkv": "SnapKV",
    "rkv": "R-KV",
    "learned": "Learned",
    "random": "Random",
}


def arguments() -> Any:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--model", "ibm-granite/granite-3.1-1b-a400m-instruct", "In Granite's format.")
    parser.add_size("--weight-dtype", "int8", "How its weights are stored.")
    evicting = list(POLICIES)[1:]
    parser.add_size("--answering", evicting, "The policies that are graded.", choices=evicting)
    parser.add_size("--diverging", evicting, "Those whose KL is measured.", choices=evicting)
    parser.add_size("--budget", 48, "Slots beyond the prompt.")
    parser.add_size("--problems", 48, "How many test problems are answered.")
    parser.add_size("--batch-size", 48, "How many all policies answer before the next begin.")
    parser.add_size("--longest-prompt", 128, "Longer test problems are skipped.")
    parser.add_size("--max-new-tokens", 256, "The most tokens in an answer to a test problem.")
    parser.add_size("--solutions", 334, "How many train the predictor. A tenth are held out.")
    parser.add_size("--lengths", [129, 160], "Their least and most tokens, with prompts.", nargs=2)
    parser.add_size("--scorer-tokens", 4608, "How many of their tokens train the scorer.")
    parser.add_size("--traces", 12, "How many answers the KL divergence is measured on.")
    return parser.parse_args()


def settings_of(name: str, args: Any) -> dict[str, Any]:
    terms = {"budget": args.budget, "beyond_prompt": True, "keep_prompt": True}
    # These were chosen by their KL divergence on the model's answers to the `TUNING_PROBLEMS`.
    tuned = {"decay": 0.01, "window": args.budget // 2, "keep_share": 0.9}
    return terms | tuned if name == "decay" else terms


def policy_of(name: str, args: Any) -> Policy | None:
    if name in DYNTS:
        return kvlab.DynTS(predictor=args.out / "predictor", **settings_of(name, args))
    own = {"predictor": args.out / "scorer"} if name == "learned" else {}
    return None if name == "full" else make_policy(name, **own, **settings_of(name, args))


def train(model: Decoder, args: Any, results: Results) -> None:
    """Trains DynTS's predictor, and the learned policy's scorer if that is compared."""
    data, (least, most) = args.out / "solutions.jsonl", args.lengths
    source = args.data / "gsm8k_train.jsonl", TUNING_PROBLEMS, TRAINING_TEMPLATE
    rows = solutions(*source, model.require_tokenizer(), range(least, most + 1))
    files.write_log(data, itertools.islice(rows, args.solutions))

    def predictor() -> dict[str, Any]:
        options: Any = AS_WRITTEN | {"prompt_template": TRAINING_TEMPLATE, "answer_marker": MARKER}
        run = kvlab.train_dynts(model, data, args.out / "predictor", solutions=True, **options)
        own = {"rank_correlation": run.rank_correlation, "top_recall": run.top_recall}
        return own | {"by_position": vars(run.by_position), "solutions": run.usable_traces}

    def scorer() -> dict[str, Any]:
        sizes = {"max_tokens": args.scorer_tokens, "context": min(args.scorer_tokens // 2, 512)}
        run = kvlab.train_policy(model, data, out=args.out / "scorer", **sizes)
        return {"rank_correlation": run.rank_correlation, "tokens": run.tokens}

    results.get("predictor", predictor)
    if "learned" in args.answering + args.diverging:
        results.get("scorer", scorer)


def compare(model: Decoder, args: Any, names: list[str]) -> dict[str, Score]:
    """Has all these policies answer a batch of problems before any answers the next."""
    data, encode = args.out / "problems.jsonl", model.require_tokenizer().encode
    rows = (x for _, x in read_rows(args.data / "gsm8k_test.jsonl", ["question"]))
    short = (x for x in rows if len(encode(fill_template(TEMPLATE, x))) <= args.longest_prompt)
    files.write_log(data, short)
    options: Any = AS_WRITTEN | {"prompt_template": TEMPLATE, "out": args.out / "test"}
    options |= {
        "temperature": 0,
        "max_new_tokens": args.max_new_tokens,
        "batch_size": args.batch_size,
    }
    policies = [policy_of(name, args) for name in names]
    for limit in [*range(args.batch_size, args.problems, args.batch_size), args.problems]:
        scores = kvlab.reasoning(model, data, policy=policies, limit=limit, **options).scores
    return {POLICIES[name]: x for name, x in zip(names, scores, strict=True)}


def full_answers(args: Any) -> list[dict[str, Any]]:
    saved = (x for path in args.out.glob("test/*/full.jsonl") for x in files.read_log(path))
    return sorted((x for x in saved if x["problem"] < args.problems), key=lambda x: x["problem"])


def long_traces(model: Decoder, args: Any) -> Traces:
    """Returns the full cache's first answers that think for over three budgets before a box."""
    table, found = automaton(MARKER, model.require_tokenizer(), model.config.vocab_size), []
    for x in full_answers(args):
        first, tokens = len(x["prompt_tokens"]), np.array(x["prompt_tokens"] + x["tokens"])
        thinking = answer_start(table, x["tokens"]) or 0
        if 3 * args.budget < thinking < len(x["tokens"]) - 1:
            found.append(LabelledTrace(tokens, slice(first, first + thinking)))
    if len(found) < args.traces:
        raise SystemExit(f"Only {len(found)} answers are that long. Raise --problems.")
    return Traces(model, found[: args.traces])


def print_divergences(model: Decoder, args: Any, results: Results) -> None:
    """Measures each policy's KL divergence, and DynTS's with its true labels too."""
    traces = functools.cache(lambda: long_traces(model, args))

    def measure(name: str, has_true_labels: bool) -> dict[str, list[float]]:
        if not has_true_labels:
            return traces().divergences(policy_of(name, args))._asdict()
        policy = GivenRatings(positions=traces().positions, **settings_of(name, args))
        return traces().divergences(policy, traces().true_ratings())._asdict()

    rows = {POLICIES[x]: (x, False) for x in args.diverging}
    rows |= {f"{POLICIES[x]}, true labels": (x, True) for x in args.diverging if x in DYNTS}
    kl = {
        title: results.get(
            f"KL of {title}, {settings_of(x[0], args)}", functools.partial(measure, *x)
        )
        for title, x in rows.items()
    }
    references = [POLICIES[x] for x in args.diverging if x in DYNTS]
    for part in Divergences._fields:
        print_row(
            "Policy", f"KL of the {part}", *(f"Less {x}" for x in references), is_heading=True
        )
        for name, values in kl.items():
            differences = (np.subtract(values[part], kl[x][part]) for x in references)
            print_row(name, f"{np.mean(values[part]):.3f}", *map(with_interval, differences))


def with_interval(values: np.ndarray) -> str:
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():+.3f} ± {half_width:.3f}"


def print_row(*cells: Any, is_heading: bool = False) -> None:
    row = f"| {' | '.join(map(str, cells))} |"
    print(f"\n{row}\n|{'---|' * len(cells)}" if is_heading else row, flush=True)


def print_accuracy(scores: dict[str, Score]) -> None:
    def points(score: Score, other: Score) -> str:
        interval = paired_interval(score.by_problem, other.by_problem)
        figures = (100 * x for x in (score.accuracy - other.accuracy, *interval))
        return "" if score is other else "{:+.0f} ({:+.0f} to {:+.0f})".format(*figures)

    references = [x for n, x in enumerate(scores) if n == 0 or x.startswith("DynTS")]
    headings = ["Policy", "Right, %", "Unfinished", "Peak cache"]
    print_row(*headings, *(f"Less {x}" for x in references), is_heading=True)
    for name, x in scores.items():
        cells = f"{100 * x.accuracy:.0f}", x.unfinished, x.peak_cache_tokens
        print_row(name, *cells, *(points(x, scores[y]) for y in references))


def print_lengths(answers: list[dict[str, Any]], budget: int) -> None:
    prompt = np.mean([len(x["prompt_tokens"]) for x in answers])
    fed = np.array([x["batch_peak_cache_tokens"] - len(x["prompt_tokens"]) for x in answers])
    full, kept = fed.mean(), fed.clip(max=budget).mean()
    print(
        f"Over {len(answers)} problems, the full cache peaks at a mean of {prompt:.0f} tokens of "
        f"prompt and {full:.0f} more. That is {(prompt + full) / (prompt + kept):.1f} times what "
        f"the budget holds of them, and {full / kept:.1f} times without the prompt.",
        flush=True,
    )


def main() -> None:
    args = arguments()
    free = ("data", "out", "answering", "diverging", "problems", "batch_size")
    settings = {key: x for key, x in vars(args).items() if key not in free}
    for name in ("gsm8k_train.jsonl", "gsm8k_test.jsonl"):
        settings[name] = files.digest([x for _, x in read_rows(args.data / name, ["question"])])
    results = Results(args.out / "results.json", settings)
    model = kvlab.load(args.model, dtype="float32", weight_dtype=args.weight_dtype)
    train(model, args, results)
    compare(model, args, ["full"])
    print_lengths(full_answers(args), args.budget)
    print_divergences(model, args, results)
    scores = compare(model, args, ["full", *args.answering])
    print_accuracy(scores)
    plots.write_png(kept_tokens.draw(scores, model.require_tokenizer()), args.out / "retention.png")
    print(f"On {results.hardware}.")


if __name__ == "__main__":
    main()
