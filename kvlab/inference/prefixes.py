"""What comes before the prompts of a `generate` call: nothing, a document, or an earlier cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kvlab.errors import KvlabError
from kvlab.inference.context import attention_span, check_context
from kvlab.inference.prefilling import decoding_capacity, read_prompts
from kvlab.inference.prompts import Prompt, encode
from kvlab.inference.rewinding import lasting_length, rewound, shared_length
from kvlab.inference.sampling import Sampler
from kvlab.inference.step import Forward
from kvlab.inference.text import Output
from kvlab.inference.text_size import check_text_size
from kvlab.inference.turns import (
    NO_HISTORY,
    encode_document,
    encode_turn,
    messages_of,
    reply_message,
    with_turn,
)
from kvlab.model.cache import (
    FIXED_ROWS,
    Cache,
    concatenate,
    has_movable_rows,
    record_for,
    record_of,
    recorded,
)
from kvlab.model.cache_record import Conversation
from kvlab.model.decoder import Decoder
from kvlab.model.policies import check_policy
from kvlab.retention import Policy
from kvlab.retention.budgets import for_length

_NO_TOKENS = np.zeros(0, int)


class Prefix(NamedTuple):
    """The prompts as token ids, and what each follows. Only `read` runs the model."""

    cache: Cache  # empty unless the caller gave one
    unread: list[np.ndarray]  # for each of its rows: a document, or turns that are read again
    prompts: list[np.ndarray]
    rows: list[int]  # of the cache, for each prompt
    messages: list[list[Any] | None]  # each prompt's whole conversation, if that is known
    is_turn: bool = False

    @property
    def lengths(self) -> list[int]:
        """Each sequence's tokens, up to the end of its prompt."""
        return (self._row_lengths[self.rows] + [len(x) for x in self.prompts]).tolist()

    @property
    def _row_lengths(self) -> np.ndarray:
        return record_of(self.cache).fed + [len(x) for x in self.unread]

    def check_lengths(
        self, model: Decoder, chunk: int | None, keeps_cache: bool, extrapolate: bool
    ) -> None:
        subjects = ["The document"] * len(self.unread)
        subjects += [f"Prompt {number + 1}" for number in range(len(self.prompts))]
        ends, policy = [*self._row_lengths.tolist(), *self.lengths], self.cache.policy
        for subject, end, tokens in zip(subjects, ends, self.unread + self.prompts, strict=True):
            if len(tokens):
                span = attention_span(policy, end, min(chunk or end, len(tokens)))
                check_context(model, span, extrapolate, "This turn" if self.is_turn else subject)
        if keeps_cache:
            _require_movable_rows(model, self.cache)
            model.check_length(max(self.lengths) + 1)  # it also holds the answer's last token
        documents = (x for x, y in zip(ends, self.unread, strict=False) if len(y))
        check_policy(model, policy, [*documents, *self.lengths])

    def check_history(self, sampler: Sampler) -> None:
        record = record_of(self.cache)
        if sampler.repetition_penalty is not None and record.fed.any() and not record.tokens:
            raise KvlabError(
                f"{NO_HISTORY} A repetition penalty needs them: pass repetition_penalty=1."
            )

    def read(self, model: Decoder, chunk: int | None, forward: Forward | None) -> tuple[Cache, int]:
        """Returns the cache that the prompts continue, and the bytes that reading it took."""
        if not any(map(len, self.unread)):
            return self.cache, 0
        capacity = decoding_capacity(self.cache, self._row_lengths.tolist(), 0)
        rows = range(self.cache.batch)
        read = read_prompts(
            model, self.unread, self.cache, capacity, rows=rows, chunk=chunk, forward=forward
        )
        return read.cache, read.peak_bytes

    def with_replies(
        self, model: Decoder, cache: Cache, start: Cache, outputs: Sequence[Output]
    ) -> Cache:
        """Records each row's conversation, from which the template will write the next turn."""
        start = recorded(start, replace(record_of(start), conversations=()))
        record = record_of(cache)

        def conversation(index: int) -> Conversation | None:
            if not (record.tokens and (asked := self.messages[index])):
                return None
            messages, row = (*asked, reply_message(model, outputs[index])), self.rows[index]
            history, began = record.tokens[index], record_of(start).fed[row]
            if 0 < began <= lasting_length(model, history, messages) < len(history):
                return Conversation(messages, start, row)
            return Conversation(messages)

        conversations = tuple(map(conversation, range(cache.batch)))
        return recorded(cache, replace(record, conversations=conversations))


def prefix_of(
    model: Decoder,
    prompts: Sequence[Prompt],
    policy: Policy | None,
    cache_dtype: str | None,
    document: Any,
    cache: Cache | None,
    raw: bool,
    chunk: int | None,
    extrapolate: bool,
) -> Prefix:
    check_policy(model, policy)
    if cache is None:
        start = model.init_cache(1, 1, policy=policy, cache_dtype=cache_dtype)
    elif document is None:
        start = _checked(model, cache, policy, cache_dtype, len(prompts))
    else:
        raise KvlabError("Give a document or a cache, not both. A turn can hold a document's text.")
    check_text_size(model, document, "The document", extrapolate, start, chunk)
    for number, prompt in enumerate(prompts, start=1):
        check_text_size(model, prompt, f"Prompt {number}", extrapolate, start, chunk)
    if cache is not None:
        return _next_turns(model, start, prompts, raw)
    messages = [messages_of(model, x, raw, document) for x in prompts]
    if document is None:
        tokens, encoded = _NO_TOKENS, [encode(model, x, raw) for x in prompts]
    else:
        tokens, encoded = encode_document(model, document, prompts, raw)
        fixed = for_length(policy, len(tokens))
        start = model.init_cache(1, 1, policy=fixed, cache_dtype=cache_dtype)
        _require_movable_rows(model, start)
        start = recorded(start, replace(record_of(start), asked_policy=policy))
    return Prefix(start, [tokens], encoded, [0] * len(prompts), messages)


def _next_turns(model: Decoder, cache: Cache, prompts: Sequence[Prompt], raw: bool) -> Prefix:
    """Continues each row, from as much of it as the chat template leaves unchanged."""
    record, unread = record_of(cache), [_NO_TOKENS] * cache.batch
    rows = [0] * len(prompts) if cache.batch == 1 else [*range(cache.batch)]
    if not (histories := record.tokens):
        encoded = [
            encode_turn(model, None, x, raw) if record.fed[row] else encode(model, x, raw)
            for row, x in zip(rows, prompts, strict=True)
        ]
        return Prefix(cache, unread, encoded, rows, [None] * len(prompts), True)

    def whole_sequence(row: int, prompt: Prompt) -> tuple[np.ndarray, list[Any] | None]:
        new, earlier = messages_of(model, prompt, raw), record.conversation(row)
        if not len(histories[row]):
            return encode(model, prompt, raw), new
        if new and earlier:
            return encode(model, messages := [*earlier.messages, *new], raw), messages
        return with_turn(model, histories[row], prompt, raw), None

    sequences, messages = zip(*map(whole_sequence, rows, prompts), strict=True)
    shared = [
        shared_length(history, sequences if cache.batch == 1 else [sequences[row]])
        for row, history in enumerate(histories)
    ]
    if shared != [*map(len, histories)]:
        each = [rewound(model, cache, row, length) for row, length in enumerate(shared)]
        cache, unread = concatenate([x for x, _ in each]), [x for _, x in each]
        shared = [record_of(x).fed[0] + len(tokens) for x, tokens in each]
    encoded = [x[shared[row] :] for row, x in zip(rows, sequences, strict=True)]
    return Prefix(cache, unread, encoded, rows, [*messages], True)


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
