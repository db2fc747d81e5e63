"""Tokenises a long document a block at a time, into the tokens that the whole text gives.

A tokenizer needs over 100 bytes of memory per character. No place is safe to cut for every
tokenizer, so blocks overlap, and are joined where both give the same tokens.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from kvlab.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer, Tokenizer

# Raise this whenever the same files come to give other tokens, or another loss mask. Runs and token
# files record it. Those that do not are of version 0.
TOKENIZATION_VERSION = 1
_BLOCK = 1 << 15  # characters
_OVERLAP = 1 << 10  # characters
_AGREEING = 8  # tokens, on each side of a join


def encode_document(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields `tokenizer.encode("".join(pieces))` in parts, reading little more than is taken."""
    blocks = (x[n : n + _BLOCK] for x in pieces for n in range(0, len(x), _BLOCK))
    if isinstance(tokenizer, ByteTokenizer):
        yield from map(tokenizer.encode, blocks)
        return
    text = _take(blocks, _BLOCK)
    if len(text) < _BLOCK:
        yield tokenizer.encode(text)
        return
    parts = _bare_tokens(tokenizer, text, blocks)
    last = tokenizer.with_opening(next(parts))
    for part in filter(len, parts):
        yield last
        last = part
    yield tokenizer.with_closing(last)


def _bare_tokens(
    tokenizer: HuggingFaceTokenizer, text: str, blocks: Iterator[str]
) -> Iterator[np.ndarray]:
    """Yields the tokens without those that the post-processor adds."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    held, done, wanted = encode(text), 0, _BLOCK
    while more := _take(blocks, wanted):
        # In a run such as "aaa…", tokens depend on where it began. Then all the text overlaps.
        for overlap in (text[-_OVERLAP:], text):
            # The overlap's tokens end as the old block's do, and start as the new block's do.
            shared, new = encode(overlap), encode(overlap + more)
            settled = len(shared) - common_prefix(shared[::-1], held[::-1])
            join = common_prefix(shared, new) - _AGREEING
            end = len(held) - len(shared) + join
            if join >= settled + _AGREEING and end > done:
                yield held[done:end]
                done = join
                break
        text, held = overlap + more, new
        wanted = _BLOCK if len(overlap) <= _OVERLAP else len(text)  # doubling keeps the time linear
    yield held[done:]


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _take(blocks: Iterator[str], characters: int) -> str:
    """Concatenates blocks until the text has `characters` characters, or the blocks run out."""
    text = ""
    while len(text) < characters and (block := next(blocks, "")):
        text += block
    return text
