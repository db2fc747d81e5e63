"""Tokenises a stream of documents: short ones in parallel batches, and long ones block by block.

A tokenizer needs over 100 bytes of memory per character. No place is safe to cut a text for every
tokenizer, so blocks overlap, and are joined where both give the same tokens.
"""

import collections
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from kvlab.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer, Tokenizer, common_prefix

# Raise this whenever the same files come to give other tokens, or another loss mask. Runs and token
# files record it. Those that do not are of version 0.
TOKENIZATION_VERSION = 1
_BATCH_CHARACTERS = 1 << 18
_MAX_THREADS = 16  # each holds a batch in memory
_BLOCK_CHARACTERS = 1 << 15
_OVERLAP_CHARACTERS = 1 << 10
_AGREEING_TOKENS = 8  # that two blocks must share on each side of a join


def encode_documents(
    documents: Iterable[Iterable[str]], tokenizer: Tokenizer
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields (document number, tokens) in order. A long document comes in several parts.

    Short documents are tokenised in batches by other threads, while this one reads and writes.
    """
    waiting: dict[int, str] = {}
    running: collections.deque[tuple[list[int], Future]] = collections.deque()
    size, threads = 0, min(os.cpu_count() or 1, _MAX_THREADS)

    def flush(left_running: int) -> Iterator[tuple[int, np.ndarray]]:
        running.append((list(waiting), pool.submit(tokenizer.encode_many, [*waiting.values()])))
        waiting.clear()
        while len(running) > left_running:
            numbers, batch = running.popleft()
            yield from zip(numbers, batch.result(), strict=True)

    with ThreadPoolExecutor(threads) as pool:
        for number, pieces in enumerate(map(iter, documents)):
            text, more = next(pieces), next(pieces, "")
            if more or len(text) > _BATCH_CHARACTERS:
                yield from flush(0)
                parts = encode_document(tokenizer, itertools.chain([text, more], pieces))
                yield from ((number, part) for part in parts)
                continue
            waiting[number] = text
            if (size := size + len(text)) > _BATCH_CHARACTERS:
                yield from flush(threads)
                size = 0
        yield from flush(0)


def encode_document(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields `tokenizer.encode("".join(pieces))` in parts, and reads the pieces only as needed."""
    size = _BLOCK_CHARACTERS
    blocks = (x[n : n + size] for x in pieces for n in range(0, len(x), size))
    if isinstance(tokenizer, ByteTokenizer):
        yield from map(tokenizer.encode, blocks)
        return
    text = _take(blocks, _BLOCK_CHARACTERS)
    if len(text) < _BLOCK_CHARACTERS:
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
    held, done, wanted = encode(text), 0, _BLOCK_CHARACTERS
    while more := _take(blocks, wanted):
        # In a run such as "aaa…", tokens depend on where it began. Then all the text overlaps.
        for overlap in (text[-_OVERLAP_CHARACTERS:], text):
            # The overlap's tokens end as the old block's do, and start as the new block's do.
            shared, new = encode(overlap), encode(overlap + more)
            settled = len(shared) - common_prefix(shared[::-1], held[::-1])
            join = common_prefix(shared, new) - _AGREEING_TOKENS
            end = len(held) - len(shared) + join
            if join >= settled + _AGREEING_TOKENS and end > done:
                yield held[done:end]
                done = join
                break
        text, held = overlap + more, new
        # Doubling a text that overlaps as a whole keeps the time linear.
        wanted = _BLOCK_CHARACTERS if len(overlap) <= _OVERLAP_CHARACTERS else len(text)
    yield held[done:]


def _take(blocks: Iterator[str], characters: int) -> str:
    """Concatenates blocks until the text has `characters` characters, or the blocks run out."""
    text = ""
    while len(text) < characters and (block := next(blocks, "")):
        text += block
    return text
