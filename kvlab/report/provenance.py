"""What a report says of its origin, without the folders and user name of the machine it ran on."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from kvlab.errors import printable

_PATH_START = re.compile(r"(?<![^\s=,:+'\"`(\[])(\w+://|[A-Za-z]:\\|(~[\w.-]*|\.\.|\./\.\.)?/)")
_FOLDER_END = re.compile(r"[/\\](?=[^\s,/\\])")


@dataclass(frozen=True)
class Provenance:
    """The inputs of the run that a report shows."""

    model: str
    data: str
    settings: Mapping[str, Any]

    def as_text(self) -> dict[str, str]:
        """Returns the lines that a report prints, which name no folder of this machine."""
        settings = shareable(self.settings)
        versions = [f"{x} {importlib.metadata.version(x)}" for x in ("kvlab", "jax", "flax")]
        return {
            "model": shareable(self.model),
            "data": shareable(self.data),
            "settings": ", ".join(f"{x}={y}" for x, y in settings.items() if y is not None),
            "hardware": jax.devices()[0].device_kind,
            "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        }


def name_of_model(given: Any, fingerprint: str) -> str:
    """Returns the name or path that a model was given by, if any, with the hash of its weights."""
    weights = f"weights {fingerprint[:12]}"
    return weights if hasattr(given, "fingerprint") else f"{given} ({weights})"


def shareable(value: Any) -> Any:
    """Returns `value` with each path that leaves the working folder cut to its last name.

    "/home/ada/texts/book.txt" becomes "book.txt". Relative paths and Hub names stay. Lists and
    dicts are handled recursively, and control characters are escaped.
    """
    if isinstance(value, str | os.PathLike):
        return printable(_without_folders(str(value)))
    if isinstance(value, Mapping):
        return {shareable(key): shareable(x) for key, x in value.items()}
    return [*map(shareable, value)] if isinstance(value, list | tuple) else value


def _without_folders(text: str) -> str:
    if not (start := _PATH_START.search(text)):
        return text
    before, path = text[: start.start()], text[start.start() :]
    folders = (path[: x.end()] for x in _FOLDER_END.finditer(path))
    # Only the disk can tell a space in a folder's name from the space that ends a path.
    folder = max((x for x in folders if _is_folder(x)), key=len, default="/")
    if folder == "/":  # as in "/no_think" or "1 / 2"
        return before + path[0] + _without_folders(path[1:])
    rest, user = path.removeprefix(folder), re.escape(Path.home().name)
    return before + _without_folders(re.sub(rf"^{user}(?![^\s,/])", "~", rest) if user else rest)


def _is_folder(path: str) -> bool:
    return not re.search(r"[\s,]", path) or os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112
