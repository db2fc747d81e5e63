"""Reads a user's file as text, in blocks or in lines."""

import codecs
import gzip
import io
import logging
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
# Bytes that are not UTF-8 arrive as the surrogates U+DC80 to U+DCFF.
_NOT_UNICODE = re.compile("[\ud800-\udfff]")
# Real UTF-8, a byte that Windows-1252 lacks, or four accented letters in a row (another script).
_NOT_WINDOWS_1252 = re.compile(
    "[^\0-\x7f\udc80-\udcff]|[\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff]{4}"
)


def read_text(path: Path, limit: int = LONGEST_TEXT) -> str:
    """Returns a whole file, which may have up to `limit` characters."""
    blocks, size = [], 0
    for block in read_blocks(path):
        if (size := size + len(block)) > limit:
            raise KvlabError(f"{path} is past the limit of {limit:,} characters. Check the file.")
        blocks.append(block)
    return "".join(blocks)


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines with their ends. Only \\n and \\r end a line."""
    lines = read_pieces(path, lambda file: iter(lambda: file.readline(LONGEST_LINE + 2), ""))
    for number, line in enumerate(lines, start=1):
        if len(line) - line.endswith("\n") > LONGEST_LINE:
            raise too_long(path, number)
        yield line


def read_blocks(path: Path) -> Iterator[str]:
    """Yields the text in pieces of bounded size. Lines end in \\n."""
    return read_pieces(path, lambda file: iter(lambda: file.read(_BLOCK_CHARACTERS), ""))


def too_long(path: Path, line: int, remedy: str = "Split it.") -> KvlabError:
    """Returns the error for a line or record that is longer than `LONGEST_LINE`."""
    return KvlabError(
        f"{path}, line {line}: a line or record is past the limit of {LONGEST_LINE:,} characters. "
        + remedy
    )


def is_unicode(text: str) -> bool:
    """Returns False if the text has lone surrogates, as JSON escapes and command lines can."""
    return text.isascii() or not _NOT_UNICODE.search(text)


def read_pieces(path: Path, split: Callable[[io.TextIOWrapper], Iterator[str]]) -> Iterator[str]:
    """Opens a text file, gzipped or not, and yields the pieces that `split` reads from it."""
    try:
        with _open_bytes(path) as stored:
            file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP else stored
            start = file.peek(4)
            marked = next((x for x, y in _MARKED_ENCODINGS.items() if start.startswith(y)), None)
            with io.TextIOWrapper(file, marked or "utf-8", errors="surrogateescape") as text:
                yield from _checked(split(text), path, marked)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KvlabError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def _open_bytes(path: Path) -> Any:
    """Opens a binary file that can peek. A bucket's cannot, and is small, so it is read whole."""
    if isinstance(path, Path):
        return path.open("rb")
    return io.BufferedReader(io.BytesIO(path.read_bytes()))


def _checked(pieces: Iterator[str], path: Path, encoding: str | None) -> Iterator[str]:
    """Yields the pieces, and refuses a file that is not text in a single encoding.

    Without a byte-order mark, the first piece that is not ASCII chooses between UTF-8 and
    Windows-1252. Looking for that piece beforehand would read a large ASCII corpus twice.
    """
    line, refusal = 1, None
    for piece in pieces:
        if not piece.isascii():
            if refusal is None and (byte := _NOT_UNICODE.search(piece)):
                place = line + piece.count("\n", 0, byte.start())
                name = (encoding or "utf-8").removesuffix("-sig").upper()
                refusal = f"{path}, line {place}: not {name} text. Save it as UTF-8, or omit it."
            if encoding is None:
                encoding = "utf-8" if _NOT_WINDOWS_1252.search(piece) else "cp1252"
                if encoding == "cp1252":
                    message = "%s is not UTF-8, and is read as Windows-1252."
                    logging.getLogger("kvlab").warning(message, path)
            if refusal:
                if encoding != "cp1252" or _NOT_WINDOWS_1252.search(piece):
                    raise KvlabError(refusal)
                piece = piece.encode("utf-8", "surrogateescape").decode(encoding)
        if "\0" in piece:
            raise KvlabError(f"{path} holds NUL bytes. Save it as UTF-8 text, or leave it out.")
        line += piece.count("\n")
        yield piece
