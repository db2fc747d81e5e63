"""The one way from a user's file to text."""

import codecs
import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from kvlab.errors import KvlabError

_BLOCK_BYTES = 1 << 20
# UTF-32 comes first because its mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{4}")  # no Western word has four accented letters in a row


def read_text(path: Path) -> str:
    return "".join(read_blocks(path))


def read_lines(path: Path) -> Iterator[str]:
    """With their ends. Only \\n and \\r end a line."""
    unfinished: list[str] = []
    for block in read_blocks(path):
        *lines, rest = block.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished = []
        unfinished.append(rest)
    yield "".join(unfinished)


def read_blocks(path: Path) -> Iterator[str]:
    """UTF-8, Windows-1252 or what a byte-order mark names, gzipped or not. Lines end in \\n."""
    blocks = _whole_characters(_raw_blocks(path))
    first = next(blocks, b"")
    marked = [name for name, marks in _MARKED_ENCODINGS.items() if first.startswith(marks)]
    encoding, line, only_ascii = marked[0] if marked else "utf-8", 1, not marked
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for block in itertools.chain(filter(None, itertools.chain([first], blocks)), [b""]):
        if only_ascii and not block.isascii():
            only_ascii = False
            if _is_western(block):
                encoding, decoder = "Windows-1252", codecs.getincrementaldecoder("cp1252")()
                logging.getLogger("kvlab").warning(
                    "%s is not UTF-8, and is read as %s.", path, encoding
                )
        try:
            if encoding == "Windows-1252" and not _is_western(block):
                block.decode("ascii")  # raises, at the first byte in doubt
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise KvlabError(
                f"{path}, line {line}: not {encoding.removesuffix('-sig').upper()} text. Save it "
                "as UTF-8, or leave it out."
            ) from error
        if "\0" in text:
            raise KvlabError(f"{path} holds NUL bytes. Save it as UTF-8 text, or leave it out.")
        line += text.count("\n")
        if text:
            yield text


def _is_western(block: bytes) -> bool:
    """False for UTF-8, for a mix with it, and for code pages of other scripts."""
    return block.decode("utf-8", "ignore").isascii() and not _OTHER_SCRIPT.search(block)


def _whole_characters(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Moves each cut past what may be the rest of a UTF-8 character."""
    held = next(blocks, b"")
    for block in blocks:
        rest = len(block[:3]) - len(block[:3].lstrip(bytes(range(0x80, 0xC0))))
        yield held + block[:rest]
        held = block[rest:]
    yield held


def _raw_blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            if not (block := file.read(_BLOCK_BYTES)).startswith(b"\x1f\x8b"):
                yield block
                yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
                return
            file.seek(0)
            with gzip.open(file) as unzipped:
                yield from iter(lambda: unzipped.read(_BLOCK_BYTES), b"")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise KvlabError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def is_unicode(text: str) -> bool:
    """False for lone surrogates, which JSON escapes and command lines can carry."""
    return text.isascii() or not re.search("[\\ud800-\\udfff]", text)
