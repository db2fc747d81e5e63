"""The exception for bad input, and helpers that word messages and make them safe to print."""

import difflib
import importlib.util
import logging
import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, TextIO

# C0 and C1 controls but tabs and line ends, changes of text direction, and undecodable bytes.
_CONTROLS = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)

# The flags that the running command accepts, or None in a call from Python.
command_flags: ContextVar[frozenset[str] | None] = ContextVar("command_flags", default=None)


class KvlabError(ValueError):
    """An error in the user's input. Its message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


def shown(value: object) -> str:
    """Returns a value's repr, short enough for a message."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python prints no integer of over 4,300 digits
        return "too large to print"
    return text if len(text) <= 60 else f"{text[:57]}..."


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns a message for an unknown name, which suggests the nearest known one or lists all."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return f"Unknown {kind} {name!r}. {remedy}"


def advice(*remedies: str) -> str:
    """Joins remedies into a sentence, leaving out those that name a flag the command lacks.

    Each is a lower-case clause, such as "lower --batch-size". At least one should name no flag.
    """
    flags = command_flags.get()
    usable = [x for x in remedies if flags is None or flags >= set(re.findall(r"--[\w-]+", x))]
    sentence = ", or ".join(usable)
    return f"{sentence[0].upper()}{sentence[1:]}." if usable else ""


def check_version(found: object, newest: int, what: str) -> None:
    """Refuses a stored file whose format version is not between 1 and `newest`."""
    if type(found) is not int or not 1 <= found <= newest:
        raise KvlabError(
            f"{what} has format version {found!r}, and this kvlab reads up to {newest}. "
            "If a newer kvlab wrote it, upgrade."
        )


def require_extra(module: str, extra: str) -> None:
    """Refuses, with the install command, if an optional dependency is missing."""
    if importlib.util.find_spec(module) is None:
        raise KvlabError(f'This needs {module}. In a clone of kvlab, run: pip install ".[{extra}]"')


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency, or refuses with the command that installs it."""
    require_extra(module, extra)
    return importlib.import_module(module)


def printable(text: str) -> str:
    """Escapes control characters, so that a file's name or contents cannot act on a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_record(record: logging.LogRecord) -> bool:
    """Escapes a log record's message. As a logging filter, it lets every record through."""
    record.msg, record.args = printable(record.getMessage()), None
    return True


logging.getLogger("kvlab").addFilter(escape_record)  # warnings name users' files too


class PrintableStream:
    """A text stream that escapes control characters before writing them to another stream."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
