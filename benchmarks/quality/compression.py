"""Scores conversions of one model on several kinds of text, from one shared calibration.

    python -m benchmarks.quality.compression MODEL prose.jsonl code.jsonl --data TEXT \\
        --ratios 0.5 0.25 --out FOLDER [--distil greedy learned] [--heads]

Each file is a kind of text, and gives the first window of each of its first documents. A method
that cannot reach a ratio is left out. --distil also trains those methods at the first ratio.
--heads draws the head diversity of the original, of its conversions at the first ratio and of its
multi-query form, and correlates each layer's spectra with the ranks that it was given.
"""

import functools
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.common.results import Results
from benchmarks.common.texts import first_windows
from kvlab.cli.output import print_table
from kvlab.compression.calibration import Statistics
from kvlab.compression.distillation import prepare
from kvlab.compression.methods import Converter, converter
from kvlab.compression.source import SIDES, cached_values, grouped_layers
from kvlab.compression.text import CALIBRATION_TOKENS, Calibration
from kvlab.eval.windows import reference_of, score_windows
from kvlab.inference.engine import Engine
from kvlab.io.array_files import read_part, store_once
from kvlab.io.files import digest
from kvlab.model.decoder import Decoder

RANKS = ["uniform", "greedy", "learned"]  # the ways to choose LRKV's
METHODS = [*RANKS, "lrkv-values", "mla", "gqa"]
Row = dict[str, Any]


def stored_statistics(calibration: Calibration, path: Path) -> dict[int, Statistics]:
    def calibrate() -> dict[str, np.ndarray]:
        return {
            f"{layer} {name}": x
            for layer, known in calibration.statistics.items()
            for name, x in (known.metrics | {"moments": known.moments}).items()
        }

    arrays = read_part(store_once(path, calibrate))
    return {
        i: Statistics(arrays[f"{i} moments"], {side: arrays[f"{i} {side}"] for side in SIDES})
        for i in grouped_layers(calibration.text.model)
    }


def converter_for(model: Decoder, name: str, ratio: float) -> Converter | None:
    try:
        if name in RANKS:
            return converter(model, "lrkv", name, ratio)
        return converter(model, name, "greedy", ratio)
    except kvlab.KvlabError:
        return None


def analyse_heads(models: dict[str, Decoder], texts: list[Path], out: Path) -> Row:
    """Returns each model's effective heads, and how well the spectra foretell LRKV's ranks."""
    analyses = kvlab.pca(models, data=texts, max_tokens=2048, out=out).models
    layers, found = analyses[0].layers, {}
    for analysis in analyses:
        heads = [layer.effective_rank for layer in analysis.layers]
        found[analysis.name] = {"least": min(heads), "mean": float(np.mean(heads))}
    found["untrained"] = {"mean": layers[0].at_init.effective_rank}
    if "lrkv" in models and len(layers) > 2:
        for side, ranks in zip(SIDES, models["lrkv"].config.lrkv_ranks.values(), strict=True):
            given = [ranks[layer.layer] for layer in layers]
            spectra = {"heads": layers, "spectrum": [getattr(x, f"{side}s") for x in layers]}
            found[f"Spearman with {side} ranks"] = {
                name: float(spearmanr([x.effective_rank for x in each], given).statistic)
                for name, each in spectra.items()
            }
    return found


def print_rows(rows: dict[str, Row], kinds: list[str]) -> None:
    def cells(name: str, row: Row) -> list[str]:
        each = (f"{row[x]['perplexity']:.2f} ({row[x]['kl']:.3f})" for x in kinds)
        return [name, f"{row['cache_ratio']:.1%}", *each, f"{row['kl']:.4f}"]

    print("Perplexity, with the KL divergence from the original in brackets:")
    print_table(["Method", "Cache", *kinds, "KL"], [cells(*x) for x in rows.items()])


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--data", help="Text to calibrate and distil on, beside the model's own.")
    parser.add_argument("--sampled-share", type=float, help="As for kvlab compress.")
    parser.add_argument("--ratios", type=float, nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--distil", nargs="+", default=[], choices=METHODS)
    parser.add_argument("--heads", action="store_true")
    parser.add_size("--methods", METHODS, "The conversions to score.", choices=METHODS)
    parser.add_size("--context", 1024, "Tokens in a window.")
    parser.add_size("--windows", 6, "Windows of each kind.")
    parser.add_size("--calibration-tokens", CALIBRATION_TOKENS, "As for kvlab compress.")
    parser.add_size("--steps", 100, "Of distillation.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = kvlab.load(args.model, "float32")
    kinds = first_windows(model.require_tokenizer(), args.texts, args.context, args.windows)
    options = {"sampled_share": args.sampled_share, "context": args.context, "steps": args.steps}
    distilling = prepare(model, args.data, **options, seed=args.seed, samples=args.out / "samples")
    text = distilling.text
    calibration = Calibration(text, args.calibration_tokens, args.seed)
    settings = {"model": model.fingerprint(), "calibration_tokens": args.calibration_tokens}
    settings |= {"data": text.given and text.given.fingerprint[:16], "sampled": text.sampled_share}
    settings |= {"scored": digest({kind: x.tolist() for kind, x in kinds.items()})}
    results = Results(args.out / "compression.json", settings | {"seed": args.seed})
    lengths = np.full(args.windows, args.context, np.int32)
    reference = functools.cache(lambda kind: reference_of(model, kinds[kind], lengths))

    @functools.cache
    def statistics() -> dict[int, Statistics]:
        return stored_statistics(calibration, args.out / "calibration.safetensors")

    @functools.cache
    def convert(name: str, ratio: float) -> Decoder:
        if (conversion := converter_for(model, name, ratio)) is None:
            parser.error(f"{name} cannot reach {ratio}.")
        return conversion(statistics(), calibration.batches())

    def score(student: Decoder) -> Row:
        row: Row = {"cache_ratio": cached_values(student.config) / cached_values(model.config)}
        for kind, windows in kinds.items():
            found = score_windows(Engine.of(student), windows, lengths, reference(kind))
            loss, kl = (sum(x) / sum(found.tokens) for x in (found.loss, found.kl))
            row[kind] = {"perplexity": math.exp(loss), "kl": kl}
        return row | {"kl": np.mean([row[x]["kl"] for x in kinds]), **student.config.lrkv_ranks}

    def converted(name: str, ratio: float) -> Row:
        return score(convert(name, ratio))

    def distilled(name: str) -> Row:
        return score(distilling.run(convert(name, args.ratios[0]), None, None))

    def heads() -> Row:
        first, models = args.ratios[0], {"original": model}
        named = {"lrkv": ("greedy", first), "mla": ("mla", first), "gqa": ("gqa", first)}
        named["mqa"] = ("gqa", 1 / next(iter(grouped_layers(model).values())).groups)
        models |= {name: convert(*x) for name, x in named.items() if converter_for(model, *x)}
        return analyse_heads(models, args.texts, args.out / "pca")

    jobs: dict[str, Any] = {"original": lambda: score(model)}
    for ratio, name in itertools.product(args.ratios, args.methods):
        if converter_for(model, name, ratio):
            jobs[f"{ratio} {name}"] = functools.partial(converted, name, ratio)
    for name in args.distil:
        jobs[f"{args.ratios[0]} {name}, {args.steps} steps"] = functools.partial(distilled, name)
    print_rows({name: results.get(name, job) for name, job in jobs.items()}, list(kinds))
    if args.heads:
        results.get(f"{args.ratios[0]} heads", heads)


if __name__ == "__main__":
    main()
