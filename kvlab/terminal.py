"""Keeps the control characters of a file's name or contents from acting on a terminal."""

import logging
import re
from typing import Any, TextIO

# C0 and C1 controls but tabs and line ends, changes of text direction, and undecodable bytes.
_CONTROLS = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Returns `text` with each control character spelt out, as in a Python string."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_record(record: logging.LogRecord) -> bool:
    """Makes a log record's message printable. It is a logging filter that passes every record."""
    record.msg, record.args = printable(record.getMessage()), None
    return True


class PrintableStream:
    """A text stream that spells out control characters before it passes them on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
