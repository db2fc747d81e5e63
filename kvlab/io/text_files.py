"""Reads a file as text, in blocks or in lines.

A byte-order mark decides the encoding, and otherwise the `encoding` that the user chose. That is
None for files that offer no choice and are UTF-8, such as configs and a checkpoint's JSON.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError

LONGEST_LINE = 2**25  # characters in a line or a record; plain text that is streamed has no limit
LONGEST_TEXT = 2**27  # characters in a file that is read whole, such as a tokenizer.json

_BLOCK_CHARACTERS = 1 << 20
_GZIP = b"\x1f\x8b"
# UTF-32 comes first because its mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
# Bytes that cannot be decoded arrive as surrogates, so that an error can name their line.
_NOT_UNICODE = re.compile("[\ud800-\udfff]")


def check_encoding(name: str) -> str:
    """Returns Python's own name for a text encoding, such as cp1252 for Windows-1252."""
    try:
        "a".encode(name)  # refuses codecs that are not for text, such as zip
        return codecs.lookup(name).name
    except (LookupError, TypeError, ValueError):
        raise KvlabError(
            f"Unknown encoding {name!r:.60}. Give a name such as utf-8, cp1252 or shift_jis."
        ) from None


def read_text(path: Path, limit: int = LONGEST_TEXT, encoding: str | None = None) -> str:
    """Returns a whole file, which may have up to `limit` characters."""
    blocks, size = [], 0
    for block in read_blocks(path, encoding):
        if (size := size + len(block)) > limit:
            raise KvlabError(f"{path} is past the limit of {limit:,} characters. Check the file.")
        blocks.append(block)
    return "".join(blocks)


def read_lines(
    path: Path, encoding: str | None = None, keep_endings: bool = False
) -> Iterator[str]:
    """Yields the lines. Each \\r or \\r\\n that ends one becomes \\n, unless `keep_endings`."""

    def split(file: io.TextIOWrapper) -> Iterator[str]:
        file.reconfigure(newline="" if keep_endings else None)
        return iter(lambda: file.readline(LONGEST_LINE + 2), "")

    for number, line in enumerate(_read_pieces(path, split, encoding), start=1):
        if len(line) > LONGEST_LINE and line[LONGEST_LINE] not in "\r\n":
            raise too_long(path, number)
        yield line


def read_blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yields the text in pieces of bounded size. Lines end in \\n."""
    return _read_pieces(path, lambda file: iter(lambda: file.read(_BLOCK_CHARACTERS), ""), encoding)


def too_long(path: Path, line: int, remedy: str = "Split it.") -> KvlabError:
    """Returns the error for a line or record that is longer than `LONGEST_LINE`."""
    return KvlabError(
        f"{path}, line {line}: a line or record is past the limit of {LONGEST_LINE:,} characters. "
        + remedy
    )


def is_unicode(text: str) -> bool:
    """Returns False if the text has lone surrogates, as JSON escapes and command lines can."""
    return text.isascii() or not _NOT_UNICODE.search(text)


def _read_pieces(
    path: Path, split: Callable[[io.TextIOWrapper], Iterator[str]], encoding: str | None
) -> Iterator[str]:
    """Opens a text file, gzipped or not, and yields the pieces that `split` reads from it."""
    try:
        with _open_bytes(path) as stored:
            file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP else stored
            start = file.peek(4)
            marked = next((x for x, y in _MARKED_ENCODINGS.items() if start.startswith(y)), None)
            name = marked or check_encoding(encoding or "utf-8")
            with io.TextIOWrapper(file, name, errors="surrogateescape") as text:
                yield from _checked(split(text), path, name, bool(encoding and not marked))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KvlabError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def _open_bytes(path: Path) -> Any:
    """Opens a binary file that can peek. A bucket's cannot, and is small, so it is read whole."""
    if isinstance(path, Path):
        return path.open("rb")
    return io.BufferedReader(io.BytesIO(path.read_bytes()))


def _checked(pieces: Iterator[str], path: Path, encoding: str, has_choice: bool) -> Iterator[str]:
    """Yields the pieces, and refuses the first that is not text in `encoding`."""
    line, name, remedy = 1, encoding.removesuffix("-sig").upper(), "Save it as UTF-8"
    if has_choice:
        remedy += ", or name its encoding, such as --encoding cp1252 for a Western file from Excel"
    for piece in pieces:
        if not piece.isascii() and (byte := _NOT_UNICODE.search(piece)):
            line += piece.count("\n", 0, byte.start())
            raise KvlabError(f"{path}, line {line}: not {name} text. {remedy}.")
        if "\0" in piece:
            raise KvlabError(f"{path} holds NUL bytes, so it is not {name} text. {remedy}.")
        line += piece.count("\n") + piece.endswith("\r")
        yield piece
