"""Chooses the conversion that `compress` applies, and checks that it can meet the budget."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from kvlab.compression import hybrid, lrkv, mla
from kvlab.compression.calibration import Statistics
from kvlab.compression.sensitivity import learned_ranks
from kvlab.compression.source import grouped_layers, kv_head_count
from kvlab.compression.text import Calibration
from kvlab.data.corpus import Batch
from kvlab.errors import KvlabError, unknown
from kvlab.model.decoder import Decoder
from kvlab.report.progress import progress_bar

METHODS = ("lrkv", "lrkv-values", "mla", "gqa", *hybrid.LINEAR_VARIANTS)
_RANKS = ("uniform", "greedy", "learned")
_LEAST_SHARE_OF_BUDGET = 0.9  # GQA has few sizes, and a far smaller one loses more than was asked
# Makes the converted model from calibration's statistics. Learned ranks also read its batches.
Converter = Callable[[Mapping[int, Statistics], Iterator[Batch]], Decoder]
# Makes it from the calibration text, with a function that trains new linear layers, if any.
Conversion = Callable[[Calibration, Callable[[Decoder], Decoder] | None], Decoder]


def default_method(model: Decoder, ratio: float) -> str:
    """Returns a method that reaches `ratio` without slowing decoding, if the model suits one.

    With RoPE, LRKV rebuilds every key at every step, so it is the last resort.
    """
    groups = kv_head_count(model)
    if model.config.position_kind != "rope":
        return "lrkv"
    last_resort = "lrkv"
    with contextlib.suppress(KvlabError):  # each refuses a model or a ratio that it does not suit
        # Every head reads the whole latent: up to here, at most twice the original's arithmetic.
        if mla.cache_width(model, ratio) <= 2 * model.config.head_dim:
            return "mla"
        last_resort = "mla"
    with contextlib.suppress(KvlabError):
        if lrkv.total_rank(model, ratio, whole_keys=True):
            return "lrkv-values"
    with contextlib.suppress(KvlabError):
        if lrkv.gqa_heads(model, ratio) / groups >= _LEAST_SHARE_OF_BUDGET * ratio:
            return "gqa"
    return last_resort


def has_mixed_windows(model: Decoder) -> bool:
    return len({x.config.window for x in grouped_layers(model).values()}) > 1


def conversion(model: Decoder, method: str, ranks: str | None, ratio: float) -> Conversion:
    """Returns the method's conversion function, after checking that it can meet the budget."""
    if variant := hybrid.LINEAR_VARIANTS.get(method):
        kept = hybrid.layers_kept(model, ratio)
        return lambda calibration, align: hybrid.to_hybrid(
            model, variant, kept, calibration.one_pass(), align, calibration.text.progress
        )
    factorise = converter(model, method, ranks, ratio)

    def convert(calibration: Calibration, align: object) -> Decoder:
        statistics = calibration.statistics
        with progress_bar(f"Converting to {method}", 1, calibration.text.progress) as show:
            show(0)
            converted = factorise(statistics, calibration.batches())
            show(1)
        return converted

    return convert


def converter(model: Decoder, method: str, ranks: str | None, ratio: float) -> Converter:
    """Returns the function of a method that factorises keys and values, and checks the budget."""
    if method == "mla":
        width = mla.cache_width(model, ratio)
        return lambda statistics, _: mla.to_mla(model, statistics, width)
    if method == "gqa":
        count = lrkv.gqa_heads(model, ratio)
        return lambda statistics, _: lrkv.to_gqa(model, statistics, count)
    if ranks != "uniform" and has_mixed_windows(model):
        raise KvlabError(
            "Only some of this model's layers have a sliding window, so moving rank between layers "
            "would change the cache's size. Use --ranks uniform."
        )
    whole_keys = method == "lrkv-values"
    total = lrkv.total_rank(model, ratio, whole_keys)

    def to_lrkv(statistics: Mapping[int, Statistics], batches: Iterator[Batch]) -> Decoder:
        if ranks == "uniform":
            chosen = lrkv.uniform_ranks(model, total, whole_keys)
        elif ranks == "greedy":
            chosen = lrkv.greedy_ranks(model, statistics, total, whole_keys)
        else:
            factored = lrkv.factored_sides(model, whole_keys)
            chosen = learned_ranks(model, statistics, total, factored, batches)
        return lrkv.to_lrkv(model, statistics, chosen, whole_keys)

    return to_lrkv


def checked_ranks(method: str, ranks: str | None) -> str | None:
    """Validates the options, and returns the rank allocation to use, or None without LRKV."""
    if method not in METHODS:
        raise KvlabError(unknown("method", str(method), METHODS))
    if ranks is not None and ranks not in _RANKS:
        raise KvlabError(unknown("kind of ranks", str(ranks), _RANKS))
    if not method.startswith("lrkv"):
        if ranks not in (None, "uniform"):
            raise KvlabError(f"Only LRKV has ranks by layer. Leave --ranks out for {method}.")
        return None
    return ranks or "greedy"
