"""A table of classes by name, to which users add their own attention variants and policies."""

from typing import TypeVar

from kvlab.errors import KvlabError

Base = TypeVar("Base")


class Registry(dict[str, type[Base]]):
    """A dict of classes by name, which refuses a name that another module has taken."""

    def __init__(self, kind: str, reserved: tuple[str, ...] = ()) -> None:
        self._kind, self._reserved = kind, reserved

    def add(self, name: str, member: type[Base]) -> None:
        """Registers a class. A module may replace its own entry, as a rerun notebook cell does."""
        owner = "kvlab" if name in self._reserved else self.get(name, member).__module__
        if owner != member.__module__:
            raise KvlabError(
                f"There is already a {self._kind} {name!r}, in {owner}. Choose another name."
            )
        self[name] = member
