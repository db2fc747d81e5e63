"""Gives the policies that one run compares the same terms."""

from collections.abc import Sequence
from dataclasses import replace

from kvlab.errors import KvlabError
from kvlab.retention.base import Policy

Stated = tuple[type[Policy], bool | None]  # a policy's class, and its `keep_prompt`


def must_keep_prompt(policy: Stated, compared: Sequence[Stated]) -> bool:
    """Returns whether a policy must be told to keep the prompt, because another does by default.

    One that states `keep_prompt` is left as it is.
    """
    is_kept = any(kind.keeps_prompt and keeps in (None, True) for kind, keeps in compared)
    kind, keeps = policy
    return is_kept and keeps is None and not kind.keeps_prompt


def on_equal_terms(policies: Sequence[Policy | None]) -> list[Policy | None]:
    """Has every policy keep the prompt if one does so by default, as DynTS does."""
    compared = [(type(x), x.keep_prompt) for x in policies if isinstance(x, Policy)]

    def adjusted(policy: Policy) -> Policy:
        if not must_keep_prompt((type(policy), policy.keep_prompt), compared):
            return policy
        if policy.moves_sinks:
            raise KvlabError(
                f"Another policy keeps the prompt, and {policy.name} cannot while it moves its "
                "sinks. Pass --no-keep-prompt to compare them, or leave out --by-slot."
            )
        return replace(policy, keep_prompt=True)

    return [adjusted(x) if isinstance(x, Policy) else x for x in policies]
