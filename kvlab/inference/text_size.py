"""Refuses a text that is too long before it is tokenised whole, which could exhaust memory."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from kvlab.errors import KvlabError
from kvlab.inference.context import attention_span, check_context, context_limit
from kvlab.inference.prefilling import require_prefill_memory
from kvlab.inference.prompts import checked_text, is_chat
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder

MAX_TEXT_BYTES = 1 << 24
_PIECE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 64  # more than a cut through a word can add


def check_text_size(
    model: Decoder,
    prompt: Any,
    subject: str,
    extrapolate: bool,
    like: Cache | None = None,
    chunk: int | None = None,
) -> None:
    """Counts a long prompt's tokens piece by piece, and stops at the first that cannot fit.

    Args:
        like: A cache with the policy and dtype that the prompt will be read under, if known.
    """
    text = "".join(_texts_in(prompt)) if is_chat(prompt) or isinstance(prompt, str) else ""
    if len(text) <= _PIECE_CHARACTERS:
        return
    if (size := len(checked_text(text).encode())) > MAX_TEXT_BYTES:
        limit = context_limit(model, extrapolate)
        fitting = f" that fits the model's context of {limit:,} tokens" if limit < math.inf else ""
        raise KvlabError(
            f"{subject} has {size:,} bytes, and kvlab tokenises at most {MAX_TEXT_BYTES:,} at "
            f"once, even with --extrapolate. Use a part of it{fitting}."
        )
    count, tokenizer = 0, model.require_tokenizer()
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False)
        count = max(count + len(piece) - _TOKENS_PER_CUT, 1)
        span = attention_span(like.policy if like else None, count, chunk or count)
        check_context(model, span, extrapolate, f"{subject} has {size:,} bytes, and its start")
        if like:
            require_prefill_memory(model, like, count, chunk)


def _texts_in(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(part)
