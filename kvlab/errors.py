"""The exception for bad input, and helpers that word its messages."""

import difflib
import importlib.util
import logging
import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from kvlab.terminal import escape_record, printable

logging.getLogger("kvlab").addFilter(escape_record)  # warnings name users' files too

# The flags of the running command. In a call from Python there is none.
command_flags: ContextVar[frozenset[str] | None] = ContextVar("command_flags", default=None)


class KvlabError(ValueError):
    """An error in the user's input. Its message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns a message for an unknown name, which suggests the nearest known one or lists all."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return f"Unknown {kind} {name!r}. {remedy}"


def advice(*remedies: str) -> str:
    """Joins remedies into a sentence, without those that name a flag which the command lacks.

    Each is a lower-case clause, such as "lower --batch-size". One should suit every command.
    """
    flags = command_flags.get()
    usable = [x for x in remedies if flags is None or flags >= set(re.findall(r"--[\w-]+", x))]
    sentence = ", or ".join(usable)
    return f"{sentence[0].upper()}{sentence[1:]}." if usable else ""


def check_version(found: object, newest: int, what: str) -> None:
    """Refuses a stored format that this release does not know."""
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
