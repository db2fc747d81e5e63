"""Reproduces format 1 of the token files, for the caches and runs that were made with it.

Format 1 added BOS and EOS even to a text that had them, tokenised each megabyte of a file
separately, and kept the spaces that were typed after a CSV file's delimiters.
"""

import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from kvlab.data.sources import Document, Source
from kvlab.data.tokenizers import ByteTokenizer, Tokenizer
from kvlab.errors import KvlabError
from kvlab.io.records import holds_records, is_delimited, read_field
from kvlab.io.text_files import read_pieces

_BLOCK_BYTES = 1 << 20


def as_read(source: Source) -> Source:
    """Returns the source with its files read and cut into pieces as format 1 did."""
    if (field := source.text_field) is None:
        return source
    return dataclasses.replace(source, read=lambda: _documents(source.files, field))


def encode(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each piece's document number and tokens."""
    for number, document in enumerate(documents):
        for index, piece in enumerate(document):
            opening, closing = ([], []) if index else tokenizer.added_ids
            yield number, np.array([*opening, *tokenizer.encode(piece, False), *closing], np.int32)


def may_differ(source: Source, tokenizer: Tokenizer) -> bool:
    """Returns whether format 1's tokens may differ from the current ones, without tokenising."""
    try:
        return _reads_differently(source) or _has_other_tokens(as_read(source), tokenizer)
    except KvlabError:
        for _ in source.documents():  # raises if the fault is the file's
            pass
        return False  # format 1 could not read this file, so nothing was made from it


def _reads_differently(source: Source) -> bool:
    if (field := source.text_field) is None:
        return False
    for path in filter(is_delimited, source.files):
        readings = (read_field(path, field, "", as_format_1=x) for x in (True, False))
        if any(old != new for old, new in itertools.zip_longest(*readings)):
            return True
    return False


def _has_other_tokens(source: Source, tokenizer: Tokenizer) -> bool:
    if isinstance(tokenizer, ByteTokenizer):
        return False
    opening, closing = tokenizer.added_ids
    starts = tuple(tokenizer.token_text(token).strip() for token in opening)
    ends = () if tokenizer.eos_id is None else tokenizer.token_text(tokenizer.eos_id).strip()
    for pieces in map(iter, source.documents()):
        text = next(pieces).strip()
        if closing or text.startswith(starts) or text.endswith(ends) or next(pieces, ""):
            return True
    return False


def _documents(files: list[Path], field: str) -> Iterator[Document]:
    for path in files:
        if holds_records(path):
            yield from ([text] for text in read_field(path, field, "", as_format_1=True))
        else:
            yield _cut_between_words(read_pieces(path, _blocks))


def _blocks(file: io.TextIOWrapper) -> Iterator[str]:
    """Yields the text in blocks that end at multiples of `_BLOCK_BYTES` in the stored bytes."""
    file.reconfigure(newline="")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    mark = len("".encode(file.encoding))
    left = -mark
    while True:
        parts, left = [], left + _BLOCK_BYTES
        while left > 0 and (part := file.read(max(left // 4, 1))):  # up to 4 bytes a character
            parts.append(part)
            left -= len(part.encode(file.encoding, "surrogateescape")) - mark
        if block := newlines.decode("".join(parts), final=not parts):
            yield block
        if not parts:
            return


def _cut_between_words(blocks: Iterator[str]) -> Iterator[str]:
    """Moves each cut between blocks back to the start of a run of whitespace."""
    held = next(blocks, "")
    for block in blocks:
        whole = held[: max(held.rfind(" "), held.rfind("\n"), 0)].rstrip() or held
        yield whole
        held = held[len(whole) :] + block
    yield held
