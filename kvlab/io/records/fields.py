"""The names of fields, which match in any case and spacing."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from kvlab.errors import KvlabError

Rows = Iterator[tuple[str, Any]]  # each with its place, for messages


def field_name(name: object) -> str:
    """Returns the same for `Correct Answer` and `correct_answer`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def check_distinct(names: Iterable[str], wanted: Collection[str], place: str) -> None:
    used = [name for name in map(field_name, names) if name in wanted]
    if len(set(used)) < len(used):
        twice = max(set(used), key=used.count)
        raise KvlabError(f"{place}: two fields are named {twice!r}. Rename one.")
