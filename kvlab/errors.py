"""The errors that a user can put right."""

import difflib
from collections.abc import Iterable


class KvlabError(ValueError):
    """Bad input. The message names the cause and the remedy."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message that offers the nearest known name, or else all of them."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return f"Unknown {kind} {name!r}. {remedy}"


def check_version(found: object, newest: int, what: str) -> None:
    """Refuses a stored format that this release does not know."""
    if type(found) is not int or not 1 <= found <= newest:
        raise KvlabError(
            f"{what} has format version {found!r}, and this kvlab reads up to {newest}. "
            "If a newer kvlab wrote it, upgrade."
        )
