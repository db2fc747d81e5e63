"""`perplexity`: how well a model predicts text, window by window."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.checkpoints.models import loaded
from kvlab.configs import io
from kvlab.configs.fields import check_counts
from kvlab.configs.sections import DataConfig
from kvlab.data.sources import Source, find_source
from kvlab.data.windows import cut_windows, full_windows
from kvlab.errors import KvlabError
from kvlab.eval.windows import (
    WindowScores,
    budgets_by_length,
    check_window,
    default_context,
    mean_per_token,
    reference_of,
    score_windows,
    window_batches,
)
from kvlab.inference.context import attention_span, check_context
from kvlab.inference.engine import Engine
from kvlab.inference.requests import CacheUsage
from kvlab.io.text_files import is_unicode
from kvlab.model.cache_spec import check_policy
from kvlab.model.decoder import Decoder
from kvlab.model.size import model_size
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.parallel.sharding import batch_shards
from kvlab.report import display
from kvlab.report.progress import progress_bar
from kvlab.retention import Policy
from kvlab.retention.budgets import for_length, is_share
from kvlab.retention.by_name import describe

_DECODED_ROWS = 16
_MANY_TOKENS = 1 << 21
_LIKE_A_LOCATION = re.compile(
    r"(?i)(tfds|generated):\S+|\S+\.(txt|md|jsonl?|ndjson|parquet|[ct]sv|gz)|[^\s*]*/\*\S*"
)


@dataclass(frozen=True)
class Perplexity(display.Shown):
    """The result of `perplexity`: the loss, any KL divergence, and the KV cache's size.

    With a full, exact cache, scoring allocates none, and the byte counts are those of decoding.
    """

    perplexity: float
    loss: float  # nats per token
    tokens: int  # that were scored
    context: int
    cache_bytes_per_token: int  # of the layers without a sliding window
    experts: Traffic | None = None  # with `expert_slots`
    kl: float | None = None  # from the reference's predictions, in nats per token
    cache_bytes: int = 0  # that the longest window needed at its peak, without padding
    peak_cache_bytes: int = 0  # allocated for a whole batch
    policy: str = "full"
    budget: float | None = None  # in tokens; under a share, the longest window's
    policy_settings: dict[str, Any] = field(default_factory=dict)
    cache_dtype: str | None = None  # None: the model's own
    loss_standard_error: float | None = None  # over the windows; None with only one
    kl_standard_error: float | None = None
    budget_share: float | None = None  # of each window's own length
    host_cache_bytes: int = 0  # of the longest window's full cache, if that was on the host


def perplexity(
    model: Decoder | str | Path,
    data: str | Path | Sequence[str] | Sequence[Path] | Source,
    *,
    policy: Policy | None = None,
    cache_dtype: str | None = None,
    kl: bool = False,
    reference: Decoder | str | Path | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    only_full_windows: bool = False,
    extrapolate: bool = False,
    batch_size: int | None = None,
    text_field: str = "text",
    encoding: str = "utf-8",
    split: str = "test",
    data_dir: str | Path | None = None,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> Perplexity:
    """Cuts each document into consecutive windows, and scores all but a window's first token.

    Args:
        model: A model, or whatever `load` takes.
        data: A text or JSONL file, a folder, a glob or "tfds:NAME". A text file is one document.
            A list of strings holds the documents themselves, and a list of `Path`s names several
            locations.
        policy: Scores by decoding, so that each token sees only what the policy kept. A window's
            first token is its prompt. A budget below 1 is that share of each window's own length.
        cache_dtype: Scores by decoding from a KV cache quantised to "int8", "k8v4" or "int4", or
            stored in a format that you have registered.
        kl: Also gives the KL divergence from the same model with a full, exact cache.
        reference: Gives the KL divergence from this model instead. It must share the tokenizer.
        context: Tokens in a window. By default 1,024, or what the model is made for if less.
        max_tokens: Reads only this many tokens, from the start of the data.
        only_full_windows: Joins short documents, and drops a long one's short last window.
        extrapolate: Scores windows that are longer than the context that the model states.
        batch_size: Windows at a time, which changes only memory and speed.
        text_field: The field of JSONL and TFDS records that holds the text.
        encoding: The encoding of text files without a byte-order mark.
        split, data_dir: Of a TFDS dataset.
        expert_slots, expert_policy, route_predictor: As for `generate`.
        mesh: Such as "fsdp=4". By default, wherever the model is.
        progress: Whether to show progress on standard error.
    """
    check_counts(2, context=context, max_tokens=max_tokens)
    choices = {"text_field": text_field, "split": split, "encoding": encoding}
    choices |= io.given({"tfds_dir": data_dir and str(data_dir)})
    source = _source_of(data, io.from_dict({"data": choices}).data)
    engine = Engine.of(
        model,
        policy=policy,
        cache_dtype=cache_dtype,
        batch_size=batch_size,
        extrapolate=extrapolate,
        expert_slots=expert_slots,
        expert_policy=expert_policy,
        route_predictor=route_predictor,
        mesh=mesh,
    )
    model, context = engine.model, context or default_context(engine.model)
    model.check_length(context)
    check_policy(model, for_length(policy, context), [1])
    original = model if kl else None
    if reference is not None:
        original = _checked_reference(loaded(reference, mesh), model, context)
    windows = _read_windows(model, source, context, max_tokens, only_full_windows, progress)
    batches = _score(engine, windows, context, original, progress)
    counts = [n for x in batches for n in x.tokens]
    loss, loss_error = mean_per_token([n for x in batches for n in x.loss], counts)
    divergence, kl_error = mean_per_token([n for x in batches for n in x.kl], counts)
    if not math.isfinite(loss):
        raise KvlabError("The loss is not finite. Check the weights, or try --dtype float32.")
    if not math.isfinite(divergence):
        raise KvlabError("The KL divergence is not finite. Check the reference's weights.")
    usage = CacheUsage.peak(x.usage for x in batches)
    cache_bytes, of_longest = usage.cache_bytes, for_length(policy, max(map(len, windows)))
    share = policy.budget if policy and is_share(policy.budget) else None
    if (
        share and engine.spec.eviction
    ):  # the longest window alone would not need a budget for each row in its state
        cache_bytes = engine.under(of_longest, cache_dtype).spec.bytes_for(usage.tokens, 1)
    return Perplexity(
        math.exp(loss),
        loss,
        sum(counts),
        context,
        model_size(model.config, cache_dtype=cache_dtype).cache_bytes_per_token,
        engine.experts.traffic if engine.experts else None,
        None if original is None else divergence,
        cache_bytes,
        usage.peak_cache_bytes,
        **describe(of_longest),
        cache_dtype=cache_dtype,
        loss_standard_error=loss_error,
        kl_standard_error=None if original is None else kl_error,
        budget_share=share,
        host_cache_bytes=usage.host_cache_bytes,
    )


def _read_windows(
    model: Decoder, source: Source, context: int, limit: int | None, only_full: bool, progress: bool
) -> list[np.ndarray]:
    windows, read, cut = [], 0, full_windows if only_full else cut_windows
    size = sum(path.stat().st_size for path in source.files)
    is_slow = min(size, limit or size) > _MANY_TOKENS  # a token has at least a byte
    with progress_bar("Tokenising", limit, progress and is_slow) as show:
        for x in cut(model.require_tokenizer(), source.documents(), context, limit):
            windows += [x] if len(x) > 1 else []
            show(read := read + len(x))
    if not windows:
        raise KvlabError(
            f"{source.name} fills no window of {context:,} tokens. Add text, lower --context or "
            "raise --max-tokens."
            if only_full
            else f"No document in {source.name} has two tokens, so none can be scored. Add text."
        )
    return windows


def _score(
    engine: Engine, windows: list[np.ndarray], context: int, original: Decoder | None, show: bool
) -> list[WindowScores]:
    """Scores the windows in batches, with the KL divergence from any `original`."""
    model, policy, sizes = engine.model, engine.spec.policy, [*map(len, windows)]
    budgets, longest = budgets_by_length(policy, sizes), max(sizes)
    check_window(engine, attention_span(for_length(policy, longest), longest, 0))
    if original is model and engine.spec.is_exact:  # the KL divergence is 0
        original = None
    if original is not None:
        subject = "With a full cache, the reference's window"
        check_context(original, longest, engine.extrapolate, subject)
    experts = None  # the reference pass has expert slots of its own, so its traffic is not counted
    if engine.experts and original is model:
        experts = Engine.of(model, expert_slots=1, expert_policy="lru").experts
    batch_size = engine.batch_size or (None if engine.spec.is_exact else _DECODED_ROWS)
    if engine.experts and batch_size:
        batch_size = engine.experts.rows_at_once(batch_size)
    batches, done, shards = list[WindowScores](), 0, batch_shards(mesh_of(model))
    with progress_bar("Scoring", sum(sizes) - len(sizes), show) as update:
        for rows, lengths in window_batches(windows, context, batch_size, shards):
            model.check_inputs(rows)
            reference = None if original is None else reference_of(original, rows, lengths, experts)
            batches.append(score_windows(engine, rows, lengths, reference, budgets=budgets))
            update(done := done + sum(batches[-1].tokens))
    return batches


def _checked_reference(reference: Decoder, model: Decoder, context: int) -> Decoder:
    own = model.require_tokenizer()
    same_tokens = (reference.tokenizer or own).identity() == own.identity()
    if reference.config.vocab_size != model.config.vocab_size or not same_tokens:
        raise KvlabError(
            "The reference has another vocabulary or tokenizer, so its predictions cannot be "
            "compared. Use the model that this one was made from."
        )
    reference.check_length(context)
    return reference


def _source_of(data: Any, config: DataConfig) -> Source:
    """Tells texts from locations by their type, and refuses texts that seem meant as locations."""
    if isinstance(data, Source):
        return data
    if data is None or isinstance(data, str | Path):
        return find_source(data, config)
    if hasattr(data, "keys"):  # iterating over a mapping or a DataFrame gives its column names
        raise KvlabError(
            f"`data` is a {type(data).__name__}, whose keys would be scored. Pass a list of its "
            'texts, such as list(data["text"]).'
        )
    items = list(data) if isinstance(data, Iterable) else []
    if items and all(isinstance(x, Path) for x in items):
        return find_source(items, config)
    if not items or not all(isinstance(x, str) and is_unicode(x) for x in items):
        raise KvlabError(
            "`data` must be a location, a list of Unicode texts or a list of pathlib.Path, not "
            f"{data!r:.60}."
        )
    # Unlike Path's methods, these take a text that is too long to be a file's name.
    paths = [os.path.expanduser(x) for x in items]  # noqa: PTH111
    names_a_file = any(os.path.isfile(x) or _LIKE_A_LOCATION.fullmatch(x) for x in paths)  # noqa: PTH113
    # One text among others may well be "." or "N/A", so folders count only if all items are.
    folders = (os.path.isdir(x) or ("/" in x and re.fullmatch("[!-~]+", x)) for x in paths)  # noqa: PTH112
    if names_a_file or all(folders):
        raise KvlabError(
            f"A list of strings is scored as texts, but {items!r:.80} seems to name files. Give "
            "locations as pathlib.Path objects, or put such texts in a JSONL file."
        )
    return Source("the given texts", [], lambda: ([text] for text in items))
