"""What comes before the prompts of a `generate` call: nothing, a document, or an earlier cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kvlab.errors import KvlabError
from kvlab.inference.context import attention_span, check_context
from kvlab.inference.prefilling import decoding_capacity, read_prompts
from kvlab.inference.prompts import Prompt, encode
from kvlab.inference.sampling import Sampler
from kvlab.inference.step import Forward
from kvlab.inference.turns import NO_HISTORY, encode_document, encode_turn
from kvlab.model.cache import FIXED_ROWS, Cache, has_movable_rows, record_for, record_of, recorded
from kvlab.model.decoder import Decoder
from kvlab.model.policies import check_policy
from kvlab.retention import Policy
from kvlab.retention.budgets import for_length


class Prefix(NamedTuple):
    """The prompts as token ids, and what each follows. Only `read` runs the model."""

    cache: Cache  # empty unless the caller gave one
    prompts: list[np.ndarray]
    rows: list[int]  # of the cache, for each prompt
    document: np.ndarray = np.zeros(0, int)

    @property
    def lengths(self) -> list[int]:
        """Each sequence's tokens, up to the end of its prompt."""
        before = record_of(self.cache).fed[self.rows] + len(self.document)
        return (before + [len(x) for x in self.prompts]).tolist()

    def check_lengths(
        self, model: Decoder, chunk: int | None, keeps_cache: bool, extrapolate: bool
    ) -> None:
        policy, is_turn = self.cache.policy, record_of(self.cache).fed.any()
        reads = [("The document", len(self.document), self.document)] if len(self.document) else []
        for number, (length, prompt) in enumerate(zip(self.lengths, self.prompts, strict=True), 1):
            reads.append(("The conversation" if is_turn else f"Prompt {number}", length, prompt))
        for subject, length, tokens in reads:
            span = attention_span(policy, length, min(chunk or length, len(tokens)))
            check_context(model, span, extrapolate, subject)
        if keeps_cache:
            _require_movable_rows(model, self.cache)
            model.check_length(max(self.lengths) + 1)  # it also holds the answer's last token
        check_policy(model, policy, [length for _, length, _ in reads])

    def check_history(self, sampler: Sampler) -> None:
        record = record_of(self.cache)
        if sampler.repetition_penalty is not None and record.fed.any() and not record.tokens:
            raise KvlabError(
                f"{NO_HISTORY} A repetition penalty needs them: pass repetition_penalty=1."
            )

    def read(self, model: Decoder, chunk: int | None, forward: Forward | None) -> tuple[Cache, int]:
        """Returns the cache that the prompts continue, and the bytes that reading it took."""
        if not len(self.document):
            return self.cache, 0
        capacity = decoding_capacity(self.cache, len(self.document), 0)
        read = read_prompts(
            model, [self.document], self.cache, capacity, chunk=chunk, forward=forward
        )
        return read.cache, read.peak_bytes


def prefix_of(
    model: Decoder,
    prompts: Sequence[Prompt],
    policy: Policy | None,
    cache_dtype: str | None,
    document: Any,
    cache: Cache | None,
    raw: bool,
) -> Prefix:
    check_policy(model, policy)
    first_row = [0] * len(prompts)
    if document is None and cache is None:
        encoded = [encode(model, x, raw) for x in prompts]
        empty = model.init_cache(1, 1, policy=policy, cache_dtype=cache_dtype)
        return Prefix(empty, encoded, first_row)
    if cache is None:
        tokens, encoded = encode_document(model, document, prompts, raw)
        empty = model.init_cache(
            1, 1, policy=for_length(policy, len(tokens)), cache_dtype=cache_dtype
        )
        _require_movable_rows(model, empty)
        record = replace(record_of(empty), asked_policy=policy)
        return Prefix(recorded(empty, record), encoded, first_row, tokens)
    if document is not None:
        raise KvlabError("Give a document or a cache, not both. A turn can hold a document's text.")
    cache = _checked(model, cache, policy, cache_dtype, len(prompts))
    rows, record = first_row if cache.batch == 1 else [*range(cache.batch)], record_of(cache)

    def encoded_for(row: int, prompt: Prompt) -> np.ndarray:
        history = record.tokens[row] if record.tokens else None
        return (
            encode_turn(model, history, prompt, raw)
            if record.fed[row]
            else encode(model, prompt, raw)
        )

    return Prefix(cache, [*map(encoded_for, rows, prompts)], rows)


def _checked(
    model: Decoder, cache: Cache, policy: Policy | None, cache_dtype: str | None, prompts: int
) -> Cache:
    if not isinstance(cache, Cache):
        raise KvlabError(
            f"Expected a cache, not {cache!r:.60}. Get one from generate(..., return_cache=True)."
        )
    _require_movable_rows(model, cache)
    record = record_for(model, cache).fetched()
    if policy is not None and policy not in (cache.policy, record.asked_policy):
        raise KvlabError(
            f"This cache is kept by {cache.policy or 'no policy'}, not by {policy}. Leave the "
            "policy out, or read the text again under it."
        )
    if cache_dtype not in (None, cache.dtype):
        raise KvlabError(
            f"This cache is stored as {cache.dtype or model.dtype}, not as {cache_dtype}. Leave "
            "cache_dtype out, or read the text again with it."
        )
    if cache.batch not in (1, prompts):
        raise KvlabError(
            f"The cache has {cache.batch} rows, and there are {prompts} prompts. Give a prompt for "
            "each row, or choose rows with cache.take(...)."
        )
    return recorded(cache, record)


def _require_movable_rows(model: Decoder, cache: Cache) -> None:
    if not has_movable_rows(model, cache):
        raise KvlabError(FIXED_ROWS)
