"""Scores KV cache compression methods at equal cache size, by perplexity and KL divergence.

    python -m benchmarks.quality.compression MODEL TRAIN_TEXT HELD_OUT_TEXT \\
        --ratios 0.5 0.33 --out FILE

The methods convert the model to low-rank KV (LRKV), multi-head latent attention (MLA) or
grouped-query attention (GQA), from one shared calibration. Models at the first compression ratio
are also distilled. Each is scored on the held-out text and on Python's standard library source.
"""

import functools
import itertools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from kvlab.compression import lrkv
from kvlab.compression.budget import cached_values
from kvlab.compression.methods import converter
from kvlab.compression.preparation import measure, prepare
from kvlab.compression.source import grouped_layers
from kvlab.configs.training import DataConfig
from kvlab.data.sources import find_source
from kvlab.io.files import digest
from kvlab.model.decoder import Decoder

METHODS = ["uniform", "greedy", "learned", "mla", "gqa"]  # the first three choose LRKV's ranks


@jax.jit
def log_probabilities(model: Decoder, row: Array) -> Array:
    return jax.nn.log_softmax(model(row[None])[0, :-1])


class Text:
    """The first `context` tokens of `count` documents, with the original model's predictions."""

    def __init__(self, model: Decoder, data: str | None, context: int, count: int) -> None:
        encode = model.require_tokenizer().encode
        starts = ("".join(x)[: 16 * context] for x in find_source(data, DataConfig()).documents())
        long = [text for text in starts if len(text) == 16 * context]
        self.rows = [encode(long[i * len(long) // count])[:context] for i in range(count)]
        self.original = [log_probabilities(model, row) for row in self.rows]

    def score(self, model: Decoder) -> dict[str, float]:
        """Returns the model's perplexity, and its KL divergence from the original per token."""
        losses, divergences = [], []
        for row, original in zip(self.rows, self.original, strict=True):
            converted = log_probabilities(model, row)
            losses.append(-converted[np.arange(len(row) - 1), row[1:]].mean())
            divergences.append(jnp.sum(jnp.exp(original) * (original - converted), axis=1).mean())
        return {"perplexity": math.exp(np.mean(losses)), "kl": float(np.mean(divergences))}


def main() -> None:
    parser = Parser(__doc__)
    for name in ("model", "train", "held_out"):
        parser.add_argument(name)
    parser.add_argument("--ratios", type=float, nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True)
    sizes = {"steps": 24, "context": 512, "windows": 4, "calibration-tokens": 8192}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_size("--methods", METHODS, "The conversions to score.", choices=METHODS)
    args = parser.parse_args()
    model = kvlab.load(args.model)
    keys = ("model", "steps", "context", "windows", "calibration_tokens")
    distilling = prepare(model, args.train, args.steps, args.context, 1, {}, 0, False)
    sources = {"held_out": args.held_out, "python": None}
    texts = {name: Text(model, data, args.context, args.windows) for name, data in sources.items()}
    scored = digest([x.tolist() for text in texts.values() for x in text.rows])
    data = {"train": distilling.corpus.fingerprint[:16], "scored": scored}
    results = Results(args.out, {key: getattr(args, key) for key in keys} | data)

    @functools.cache
    def statistics() -> Any:
        return measure(model, distilling.corpus, args.calibration_tokens, 0, False)

    @functools.lru_cache(maxsize=1)
    def convert(name: str, ratio: float) -> tuple[Decoder, np.ndarray | None]:
        if name in ("mla", "gqa"):
            return converter(model, name, None, ratio)(statistics())
        return converter(model, "lrkv", name, ratio)(statistics())

    def score(student: Decoder) -> dict[str, Any]:
        ratio = cached_values(student.config) / cached_values(model.config)
        scores = {name: text.score(student) for name, text in texts.items()}
        return {"cache_ratio": ratio, **scores, "ranks": student.config.lrkv_ranks}

    def row(name: str, ratio: float, distil: bool) -> dict[str, Any]:
        student, start_ranks = convert(name, ratio)
        if not distil:
            return score(student)
        return score(distilling.run(student, start_ranks, None)[0])

    results.get("original", lambda: score(model))
    layers, head_dim = grouped_layers(model), model.config.head_dim
    for ratio in args.ratios:
        # Every method gets the cache size that uniform ranks reach, except GQA, which can only
        # remove whole KV heads.
        rank = lrkv.uniform_ranks(model, lrkv.total_rank(model, ratio)).max()
        uniform_ratio = 1 / next(iter(layers.values())).groups + rank / head_dim
        runs = itertools.product(args.methods, (False, True))
        for name, distil in runs:
            if (ratio == args.ratios[0] and name != "gqa") if distil else name != "learned":
                label = f"{ratio} {name}{' distilled' * distil}"
                budget = ratio if name == "gqa" else uniform_ratio
                results.get(label, functools.partial(row, name, budget, distil))


if __name__ == "__main__":
    main()
