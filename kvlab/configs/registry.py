"""A table of classes by name, to which users add their own variants, policies and formats."""

import contextlib
import inspect
import sys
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


def users_source(kind: type) -> list[str]:
    """Returns the source of the user's modules that define a class and its bases.

    A notebook has no file, so there it returns the methods' source and the class's constants.
    """
    found = []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("kvlab", "abc", "builtins"):
            continue
        try:
            found.append(inspect.getsource(sys.modules[base.__module__]))
        except (KeyError, OSError, TypeError):
            for name, member in vars(base).items():
                with contextlib.suppress(OSError, TypeError):
                    is_constant = isinstance(member, int | float | str | tuple)
                    found.append(f"{name}={member}" if is_constant else inspect.getsource(member))
    return found
