"""Measures eviction policies' KL divergence from the full KV cache, on worked solutions.

    python -m benchmarks.quality.retention_kl MODEL gsm8k_train.jsonl gsm8k_test.jsonl --out FOLDER

The model is teacher-forced with solutions from the second file. DynTS's predictor trains on those
of the first, less any that are scored, so one file may be given twice. Every policy keeps the
prompt, and has `--budget` slots beyond it.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from kvlab.inference.prompts import encode, padded
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.problems import Problem
from kvlab.problems.reading import read_problems
from kvlab.retention import Policy
from kvlab.retention.by_name import make_policy
from kvlab.retention.policies.dynts import answer_start, automaton
from kvlab.retention.policies.predictor import load_predictor

POLICIES = ["dynts", "h2o", "random", "streaming"]


class Example(NamedTuple):
    problem: Problem
    prompt: np.ndarray
    solution: np.ndarray


def examples(model: Decoder, path: Path, raw: bool) -> Iterator[Example]:
    tokenizer = model.require_tokenizer()
    for problem in read_problems(path, "test", None, 0, "\n" if raw else ""):
        solution = tokenizer.encode(problem.solution, add_special_tokens=False)
        yield Example(problem, encode(model, problem.prompt, raw), solution)


def stacked(rows: list[np.ndarray]) -> np.ndarray:
    longest = max(map(len, rows))
    return np.stack([np.pad(x, (0, longest - len(x))) for x in rows])


def full_states(model: Decoder, scored: list[Example]) -> np.ndarray:
    """Returns the final hidden state that predicts each solution token, from one uncached pass."""
    tokens = stacked([np.concatenate([x.prompt, x.solution]) for x in scored])
    forward = jax.jit(lambda model, row: model.hidden_states(row[None])[0][0])
    steps = np.arange(max(len(x.solution) for x in scored))
    states = (np.asarray(forward(model, row)) for row in tokens)
    places = (len(x.prompt) - 1 + steps for x in scored)
    return np.stack([x.take(at, 0, mode="clip") for x, at in zip(states, places, strict=True)], 1)


def decoded_logits(model: Decoder, scored: list[Example], policy: Policy) -> Iterator[Array]:
    """Yields the logits that predict each position of the solutions, decoding under the policy."""
    ids, real = padded([x.prompt for x in scored], max(len(x.prompt) for x in scored))
    capacity = ids.shape[1] + max(len(x.solution) for x in scored)
    cache = model.init_cache(len(ids), capacity, policy=policy)
    logits, cache = kvlab.prefill(model, jnp.asarray(ids), cache, jnp.asarray(real, int))
    for tokens in stacked([x.solution for x in scored]).T:
        yield logits
        logits, cache = kvlab.decode_step(model, jnp.asarray(tokens), cache)


@jax.jit
def divergence(model: Decoder, full_state: Array, logits: Array) -> Array:
    full = jax.nn.log_softmax(model.logits(full_state))
    return jnp.sum(jnp.exp(full) * (full - jax.nn.log_softmax(logits)), axis=-1)


def mean_and_error(sums: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """Returns the mean KL divergence per token, and its standard error over solutions."""
    mean = sums.sum() / counts.sum()
    error = np.std(sums - mean * counts, ddof=1) * len(sums) ** 0.5 / counts.sum()
    return {"kl": float(mean), "error": float(error), "tokens": int(counts.sum())}


def arguments() -> Any:
    parser = Parser(__doc__)
    parser.add_argument("model")
    for name in ("train", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--raw", action="store_true", help="Use no chat template.")
    parser.add_size("--budget", 32, "Slots beyond the prompt.")
    parser.add_size("--solutions", 16, "How many solutions are scored.")
    parser.add_size("--lengths", [1, 128], "A scored solution's least and most tokens.", nargs=2)
    parser.add_size("--longest-prompt", 128, "A scored problem's most tokens.")
    parser.add_size("--traces", 48, "How many solutions train the predictor.")
    parser.add_size("--longest-trace", 256, "The most tokens in one of those, with its prompt.")
    parser.add_size("--policies", POLICIES, "The policies, each with any settings.")
    return parser.parse_args()


def choose(model: Decoder, args: Any) -> tuple[list[Example], list[Problem]]:
    """Returns the first examples that fit the lengths: those to score, and others to train on."""
    least, most = args.lengths
    fitting = (
        x
        for x in examples(model, args.test, args.raw)
        if least <= len(x.solution) <= most and len(x.prompt) <= args.longest_prompt
    )
    if len(scored := list(itertools.islice(fitting, args.solutions))) < args.solutions:
        raise SystemExit(f"Only {len(scored)} solutions fit. Widen --lengths or --longest-prompt.")
    others = (
        x.problem
        for x in examples(model, args.train, args.raw)
        if len(x.prompt) + len(x.solution) <= args.longest_trace
        and all(x.problem.prompt != y.problem.prompt for y in scored)
    )
    return scored, list(itertools.islice(others, args.traces))


def train_predictor(model: Decoder, problems: list[Problem], args: Any) -> dict[str, Any]:
    data, instruction = args.out / "train.jsonl", "\n" if args.raw else ""
    rows = ({"problem": x.prompt, "solution": x.solution, "answer": x.gold} for x in problems)
    files.write_log(data, rows)
    run = kvlab.train_dynts(
        model, data, args.out / "predictor", solutions=True, instruction=instruction, raw=args.raw
    )
    own = {"rank_correlation": run.rank_correlation, "top_recall": run.top_recall}
    return own | {"by_position": vars(run.by_position), "traces": run.usable_traces}


def main() -> None:
    args = arguments()
    model, predictor = kvlab.load(args.model), args.out / "predictor"
    scored, training = choose(model, args)
    texts = [(x.prompt, x.solution) for x in (*training, *(x.problem for x in scored))]
    settings = {key: getattr(args, key) for key in ("model", "budget", "raw", "solutions")}
    results = Results(args.out / "results.json", settings | {"data": files.digest(texts)})
    results.get("predictor", lambda: train_predictor(model, training, args))

    marker = load_predictor(predictor).answer_marker
    table = automaton(marker, model.require_tokenizer(), model.config.vocab_size)
    lengths = np.array([len(x.solution) for x in scored])
    starts = [answer_start(table, x.solution.tolist()) or len(x.solution) for x in scored]
    index = np.arange(lengths.max())[:, None]
    parts = {"solution": index < lengths, "final_answer": (index > starts) & (index < lengths)}
    full = functools.cache(lambda: full_states(model, scored))
    prompt_length = np.mean([len(x.prompt) for x in scored])
    results.get("mean tokens", lambda: {"prompt": prompt_length, "solution": lengths.mean()})

    def measure(name: str) -> dict[str, Any]:
        own = predictor if name.startswith("dynts") else None
        policy = make_policy(
            name, budget=args.budget, beyond_prompt=True, keep_prompt=True, predictor=own
        )
        assert policy is not None
        steps = zip(full(), decoded_logits(model, scored, policy), strict=True)
        kl = np.array([np.asarray(divergence(model, *step)) for step in steps])
        return {
            key: mean_and_error(kl.sum(axis=0, where=x), x.sum(axis=0)) for key, x in parts.items()
        }

    for name in args.policies:
        results.get(name, functools.partial(measure, name))


if __name__ == "__main__":
    main()
