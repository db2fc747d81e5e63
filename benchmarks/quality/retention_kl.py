"""Measures each eviction policy's KL divergence from the full KV cache, on GSM8K's solutions.

    python -m benchmarks.quality.retention_kl MODEL gsm8k_train.jsonl gsm8k_test.jsonl --out FOLDER

The model is teacher-forced with the reference solutions. DynTS's predictor trains on the first
file, and the second is scored.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from kvlab.inference.prompts import bucket, encode, padded
from kvlab.io import files
from kvlab.io.records import read_field
from kvlab.model.decoder import Decoder
from kvlab.retention import Policy
from kvlab.retention.by_name import make_policy
from kvlab.retention.policies.marker import answer_start, automaton

MARKER = "####"
BASELINES = ["streaming", "h2o", "snapkv", "rkv"]


def read(path: Path, field: str, count: int) -> list[str]:
    return list(itertools.islice(read_field(path, field, "Give GSM8K's own files."), count))


def predictions(
    model: Decoder, prompts: list[np.ndarray], solutions: list[np.ndarray], policy: Policy | None
) -> Any:
    """Yields the log-probabilities that the model predicts for each position of the solutions."""
    lengths = np.array([len(x) for x in solutions])
    tokens = np.stack([np.pad(x, (0, lengths.max() - len(x))) for x in solutions])
    ids, real = padded(prompts, bucket(max(map(len, prompts))))
    cache = model.init_cache(len(ids), ids.shape[1] + int(lengths.max()), policy=policy)
    logits, cache = kvlab.prefill(model, jnp.asarray(ids), cache, jnp.asarray(real, int))
    for index in range(lengths.max()):
        yield jax.nn.log_softmax(logits)
        logits, cache = kvlab.decode_step(model, jnp.asarray(tokens[:, index]), cache)


@jax.jit
def divergence(full: Array, budgeted_run: Array) -> Array:
    return jnp.sum(jnp.exp(full) * (full - budgeted_run), axis=-1)


def mean_and_error(sums: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    """Returns the mean KL divergence per token, and its standard error over solutions."""
    mean = sums.sum() / counts.sum()
    error = np.std(sums - mean * counts, ddof=1) * len(sums) ** 0.5 / counts.sum()
    return {"kl": float(mean), "error": float(error), "tokens": int(counts.sum())}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    for name in ("train", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True)
    for name, default in {"budget": 32, "solutions": 32, "traces": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_size("--baselines", BASELINES, "The policies to compare DynTS with.")
    args = parser.parse_args()
    model = kvlab.load(args.model)
    tokenizer, predictor = model.require_tokenizer(), args.out / "predictor"
    keys = ("model", "budget", "solutions", "traces")
    data = files.digest(
        [read(args.train, "answer", args.traces), read(args.test, "answer", args.solutions)]
    )
    results = Results(
        args.out / "results.json", {key: getattr(args, key) for key in keys} | {"data": data}
    )

    def train() -> dict[str, Any]:
        responses = args.out / "responses.jsonl"
        files.write_log(
            responses, ({"response": x} for x in read(args.train, "answer", args.traces))
        )
        options: dict[str, Any] = {"answer_marker": MARKER, "limit": args.traces, "instruction": ""}
        run = kvlab.train_dynts(model, args.train, predictor, responses=responses, **options)
        own = {"rank_correlation": run.rank_correlation, "top_recall": run.top_recall}
        return own | {"by_position": vars(run.by_position)}

    results.get("predictor", train)
    prompts = [encode(model, x, raw=False) for x in read(args.test, "question", args.solutions)]
    answers = read(args.test, "answer", args.solutions)
    solutions = [tokenizer.encode(x, add_special_tokens=False) for x in answers]
    table = automaton(MARKER, tokenizer, model.config.vocab_size)
    lengths = np.array([len(x) for x in solutions])
    starts = np.array([answer_start(table, x.tolist()) for x in solutions])
    index = np.arange(lengths.max())[:, None]
    parts = {"solution": index < lengths, "final_answer": (index > starts) & (index < lengths)}
    full = functools.cache(lambda: list(predictions(model, prompts, solutions, None)))

    def measure(name: str, **settings: Any) -> dict[str, Any]:
        own = predictor if name == "dynts" else None
        policy = make_policy(
            name, budget=args.budget, beyond_prompt=True, predictor=own, **settings
        )
        kl = np.array(list(map(divergence, full(), predictions(model, prompts, solutions, policy))))
        return {
            key: mean_and_error(kl.sum(axis=0, where=x), x.sum(axis=0)) for key, x in parts.items()
        }

    for name in ("dynts", *args.baselines):
        results.get(name, functools.partial(measure, name))
    # These separate the effect of DynTS's predictor from that of its window and of keeping the
    # whole question.
    wide = {"window": args.budget * 3 // 4, "keep_share": 0.8}
    results.get("dynts, wide window", functools.partial(measure, "dynts", **wide))
    results.get("dynts, only a window", functools.partial(measure, "dynts", window=args.budget))


if __name__ == "__main__":
    main()
