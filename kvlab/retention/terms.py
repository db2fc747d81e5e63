"""Gives the policies that one run compares the same terms."""

from collections.abc import Sequence
from dataclasses import replace

from kvlab.errors import KvlabError
from kvlab.retention.base import Policy


def on_equal_terms(policies: Sequence[Policy | None]) -> list[Policy | None]:
    """Has every policy keep the prompt if one does so by default, as DynTS does.

    A policy that states `keep_prompt` is left as it is.
    """
    undecided = [x for x in policies if isinstance(x, Policy) and x.keep_prompt is None]
    keeper = next((x for x in undecided if x.keeps_prompt), None)
    if keeper is None:
        return list(policies)

    def keeping_prompt(policy: Policy) -> Policy:
        if policy.moves_sinks:
            raise KvlabError(
                f"{keeper.name} keeps the prompt, and {policy.name} cannot while it moves its "
                "sinks. Pass --no-keep-prompt to compare them, or leave out --by-slot."
            )
        return policy if policy.keeps_prompt else replace(policy, keep_prompt=True)

    return [x and (keeping_prompt(x) if x in undecided else x) for x in policies]
