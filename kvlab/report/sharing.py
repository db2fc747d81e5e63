"""Removes what is private to a machine, its folders and its user's name, from text for sharing."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvlab.terminal import printable

_PATH_START = re.compile(r"(?<![^\s=,:+'\"`(\[])(\w+://|[A-Za-z]:\\|(~[\w.-]*|\.\.|\./\.\.)?/)")
_FOLDER_END = re.compile(r"[/\\](?=[^\s,/\\])")


def shareable(value: Any) -> Any:
    """Returns `value` with each path that leaves the working folder cut to its last name.

    "/home/ada/texts/book.txt" becomes "book.txt". Relative paths and Hub names stay. It goes
    through lists and dicts, and spells out control characters.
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
