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
from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.configs.fields import check_counts
from kvlab.configs.training import DataConfig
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
from kvlab.inference.usage import CacheUsage
from kvlab.io.text_files import is_unicode
from kvlab.model.cache import sequence_bytes
from kvlab.model.decoder import Decoder
from kvlab.model.policies import check_policy
from kvlab.model.size import model_size
from kvlab.offload.expert_cache import with_expert_cache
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
        data: A text or JSONL file, a folder, a glob or "tfds:NAME". A text file is one document.
            A list of strings holds the documents themselves, and a list of `Path`s names several
            locations.
        policy: Scores by decoding, so that each token sees only what the policy kept. A window's
            first token is its prompt. A budget below 1 is that share of each window's own length.
        cache_dtype: Scores by decoding from a KV cache quantised to "int8", "k8v4" or "int4".
        kl: Also gives the KL divergence from the same model with a full, exact cache.
        reference: Gives the KL divergence from this model instead. It must share the tokenizer.
        context: Tokens in a window. By default 1,024, or what the model is made for if less.
        max_tokens: Reads only this many tokens, from the start of the data.
        only_full_windows: Joins short documents, and drops a long one's short last window.
        extrapolate: Scores windows that are longer than the context that the model states.
        batch_size: Windows at a time, which changes only memory and speed.
        text_field: Of JSONL and TFDS records.
        encoding: Of text files without a byte-order mark.
        split, data_dir: Of a TFDS dataset.
        expert_slots, expert_policy, route_predictor: As for `generate`.
        mesh: Such as "fsdp=4". By default, wherever the model is.
    """
    check_counts(2, context=context, max_tokens=max_tokens)
    check_counts(batch_size=batch_size)
    check_cache_dtype(cache_dtype)
    choices = {"text_field": text_field, "split": split, "encoding": encoding}
    choices |= io.given({"tfds_dir": data_dir and str(data_dir)})
    source = _source_of(data, io.from_dict({"data": choices}).data)
    model, experts = with_expert_cache(model, mesh, expert_slots, expert_policy, route_predictor)
    context = context or default_context(model)
    model.check_length(context)
    check_policy(model, policy)
    check_policy(model, for_length(policy, context), [1])
    original = model if kl else None
    if reference is not None:
        original = _checked_reference(loaded(reference, mesh), model, context)
    empty = model.init_cache(1, 1, policy=policy, cache_dtype=cache_dtype)
    decodes = bool(policy or cache_dtype)
    # The reference pass has slots of its own, so that its traffic is not counted.
    apart = (
        with_expert_cache(model, None, 1, "lru", None)[1] if experts and original is model else None
    )
    windows, read, cut = [], 0, full_windows if only_full_windows else cut_windows
    size = sum(path.stat().st_size for path in source.files)
    slow = min(size, max_tokens or size) > _MANY_TOKENS  # a token has at least a byte
    with progress_bar("Tokenising", max_tokens, progress and slow) as show:
        for x in cut(model.require_tokenizer(), source.documents(), context, max_tokens):
            windows += [x] if len(x) > 1 else []
            show(read := read + len(x))
    if not windows:
        raise KvlabError(
            f"{source.name} fills no window of {context:,} tokens. Add text, lower --context or "
            "raise --max-tokens."
            if only_full_windows
            else f"No document in {source.name} has two tokens, so none can be scored. Add text."
        )
    budgets = budgets_by_length(policy, [*map(len, windows)])
    of_longest = for_length(policy, longest := max(map(len, windows)))
    check_window(model, attention_span(of_longest, longest, 0), extrapolate)
    if original is not None and (original is not model or decodes):
        check_context(original, longest, extrapolate, "With a full cache, the reference's window")
    tokens, done = sum(len(window) - 1 for window in windows), 0
    shards = batch_shards(mesh_of(model))
    batches: list[WindowScores] = []
    batch_size = batch_size or (_DECODED_ROWS if decodes else None)
    batch_size = experts.rows_at_once(batch_size) if experts and batch_size else batch_size
    with progress_bar("Scoring", tokens, progress) as show:
        for rows, lengths in window_batches(windows, context, batch_size, shards):
            model.check_inputs(rows)
            exact = None
            if original is not None and (original is not model or decodes):
                exact = reference_of(original, rows, lengths, apart)
            batches.append(
                score_windows(model, rows, lengths, empty, experts, exact, budgets=budgets)
            )
            show(done := done + int(np.maximum(lengths - 1, 0).sum()))
    counts = [n for x in batches for n in x.tokens]
    loss, loss_error = mean_per_token([n for x in batches for n in x.loss], counts)
    divergence, kl_error = mean_per_token([n for x in batches for n in x.kl], counts)
    if not math.isfinite(loss):
        raise KvlabError("The loss is not finite. Check the weights, or try --dtype float32.")
    if not math.isfinite(divergence):
        raise KvlabError("The KL divergence is not finite. Check the reference's weights.")
    usage = CacheUsage.peak(x.usage for x in batches)
    if budgets is not None:  # the longest window alone would not need the others' policy state
        alone = model.init_cache(1, 1, policy=of_longest, cache_dtype=cache_dtype)
        usage = usage._replace(cache_bytes=sequence_bytes(model, alone, usage.tokens, 1))
    return Perplexity(
        math.exp(loss),
        loss,
        tokens,
        context,
        model_size(model.config, cache_dtype=cache_dtype).cache_bytes_per_token,
        experts.traffic if experts else None,
        None if original is None else divergence,
        usage.cache_bytes,
        usage.peak_cache_bytes,
        **describe(of_longest),
        cache_dtype=cache_dtype,
        loss_standard_error=loss_error,
        kl_standard_error=None if original is None else kl_error,
        budget_share=policy.budget if policy and is_share(policy.budget) else None,
    )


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
