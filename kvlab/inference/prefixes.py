"""What comes before the prompts of a `generate` call: nothing, a document, or an earlier cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kvlab.errors import KvlabError
from kvlab.inference.context import check_span, check_text_size
from kvlab.inference.prompts import Prompt, encode
from kvlab.inference.rewinding import lasting_length, rewound, shared_length
from kvlab.inference.runner import Runner
from kvlab.inference.text import Output
from kvlab.inference.turns import (
    encode_document,
    encode_turn,
    messages_of,
    reply_message,
    with_question,
    with_turn,
)
from kvlab.model.bare_arrays import with_own_classes
from kvlab.model.cache import Cache, concatenate, record_for, record_of, recorded
from kvlab.model.cache_record import Conversation
from kvlab.model.cache_spec import CacheSpec, check_policy
from kvlab.model.decoder import Decoder
from kvlab.retention import Policy
from kvlab.retention.budgets import for_length

_NO_TOKENS = np.zeros(0, int)


class Prefix(NamedTuple):
    """The prompts as token ids, and what each follows. Only `read` runs the model."""

    spec: CacheSpec
    cache: Cache | None  # the caller's, as far as the chat template leaves it unchanged
    unread: list[np.ndarray]  # for each row: a document, or turns that must be read again
    prompts: list[np.ndarray]
    rows: list[int]  # of the cache, for each prompt
    messages: list[list[Any] | None]  # each prompt's whole conversation, if that is known
    asked_policy: Policy | None = None  # before a document fixed its share to a number

    def check_lengths(self, runner: Runner, keeps_cache: bool) -> None:
        """Refuses what would not fit the context or the budget, before anything is read."""
        row_ends = np.array([len(x) for x in self.unread])
        row_ends += record_of(self.cache).fed if self.cache else 0
        ends = row_ends[self.rows] + [len(x) for x in self.prompts]
        pieces = [("The document", *x) for x in zip(row_ends, self.unread, strict=True)]
        pieces += [(f"Prompt {n + 1}", x, self.prompts[n]) for n, x in enumerate(ends)]
        pieces = [(subject, int(end), tokens) for subject, end, tokens in pieces if len(tokens)]
        for subject, end, tokens in pieces:
            check_span(runner, end, len(tokens), "This turn" if self.cache else subject)
        if keeps_cache:  # which also holds the answer's last token
            runner.model.check_length(ends.max() + 1)
        check_policy(runner.model, self.spec.policy, (end for _, end, _ in pieces))

    def read(self, runner: Runner) -> tuple[Cache | None, int]:
        """Returns the cache that the prompts continue, and the bytes that prefilling it took."""
        if not any(map(len, self.unread)):
            return self.cache, 0
        return runner.prefill(self.unread, prefix=self.cache)[1:]

    def with_replies(
        self, model: Decoder, cache: Cache, start: Cache | None, outputs: Sequence[Output]
    ) -> Cache:
        """Records each row's conversation, from which the template will write the next turn."""
        start = start and recorded(start, replace(record_of(start), conversations=()))
        record = record_of(cache)

        def conversation(index: int) -> Conversation | None:
            if not (record.tokens and (asked := self.messages[index])):
                return None
            messages, row = (*asked, reply_message(model, outputs[index])), self.rows[index]
            history, began = record.tokens[index], record_of(start).fed[row] if start else 0
            if 0 < began <= lasting_length(model, history, messages) < len(history):
                return Conversation(messages, start, row)
            return Conversation(messages)

        conversations = tuple(map(conversation, range(cache.batch)))
        asked = self.asked_policy or record.asked_policy
        return recorded(cache, replace(record, conversations=conversations, asked_policy=asked))


def prefix_of(
    runner: Runner, prompts: Sequence[Prompt], document: Any, cache: Cache | None, raw: bool
) -> Prefix:
    """Tokenises the prompts, as questions on a document, as turns after a cache, or alone."""
    model, spec = runner.model, runner.spec
    if cache is not None:
        if document is not None:
            raise KvlabError(
                "Give a document or a cache, not both. A turn can hold a document's text."
            )
        cache = checked_cache(model, cache, spec, len(prompts))
        runner = replace(runner, spec=cache.spec)
    texts = {"The document": document} | {f"Prompt {n + 1}": x for n, x in enumerate(prompts)}
    for subject, text in texts.items():
        check_text_size(model, text, subject, runner.extrapolate, runner)
    if cache is not None:
        return _next_turns(model, cache, prompts, raw)
    messages = [messages_of(model, x, raw, document) for x in prompts]
    if document is None:
        tokens, encoded = _NO_TOKENS, [encode(model, x, raw) for x in prompts]
    else:
        tokens, encoded = encode_document(model, document, prompts, raw)
        if (fixed := for_length(spec.policy, len(tokens))) != spec.policy:
            spec = CacheSpec.of(model, fixed, spec.cache_dtype)
    return Prefix(spec, None, [tokens], encoded, [0] * len(prompts), messages, runner.spec.policy)


def _next_turns(model: Decoder, cache: Cache, prompts: Sequence[Prompt], raw: bool) -> Prefix:
    """Continues each row, from as much of it as the chat template leaves unchanged."""
    record, unread = record_of(cache), [_NO_TOKENS] * cache.batch
    rows = [0] * len(prompts) if cache.batch == 1 else [*range(cache.batch)]
    if not (histories := record.tokens):
        encoded = [
            encode_turn(model, None, x, raw) if record.fed[row] else encode(model, x, raw)
            for row, x in zip(rows, prompts, strict=True)
        ]
        return Prefix(cache.spec, cache, unread, encoded, rows, [None] * len(prompts))

    def whole_sequence(row: int, prompt: Prompt) -> tuple[np.ndarray, list[Any] | None]:
        new, earlier = messages_of(model, prompt, raw), record.conversation(row)
        if not len(histories[row]):
            return encode(model, prompt, raw), new
        if earlier and earlier.awaits_question:
            text = earlier.messages[0]["content"] if earlier.messages else None
            sequence = with_question(model, histories[row], text, prompt, raw)
            return sequence, messages_of(model, prompt, text is None, text)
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
    return Prefix(cache.spec, cache, unread, encoded, rows, [*messages])


def checked_cache(model: Decoder, cache: Cache, asked: CacheSpec, prompts: int) -> Cache:
    """Refuses a cache of another model, policy or dtype, or with the wrong number of rows."""
    if not isinstance(cache, Cache):
        raise KvlabError(
            f"Expected a cache, not {cache!r:.60}. Get one from read_document, load_cache or "
            "generate(..., return_cache=True)."
        )
    cache = with_own_classes(model, cache)
    record = record_for(model, cache).fetched()
    policy, cache_dtype = asked.policy, asked.cache_dtype
    if policy is not None and not _is_among(policy, [cache.policy, record.asked_policy]):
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


def _is_among(policy: Policy, others: Sequence[Policy | None]) -> bool:
    """A loaded cache's policy may hold a copy of the same predictor, or another path to it."""
    alike = (x for x in others if x and type(x) is type(policy))
    return policy in others or any(x.identity() == policy.identity() for x in alike)
