"""Policies that evict nothing: they keep the full KV cache, and choose a small one from it.

Decoding goes in rounds. Some tokens are drafted from the small cache, and then read in one pass
over the full cache, whose attention chooses the next small one.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.configs.fields import check_count
from kvlab.errors import KvlabError, unknown
from kvlab.retention.base import Policy, Scores, Slots, check_number, check_switch, register
from kvlab.retention.budgets import clip, limits_with

MAX_ROUND = 64  # tokens
_INHERITED = 0.97  # of what a slot has inherited, by the slot after it
_DEFAULT_INTERVAL = 16
_PLACES = ("device", "host")


class Division(NamedTuple):
    """How each row's budget is divided, in tokens."""

    budget: Any
    first: Any  # the earliest tokens, which are always chosen
    window: Any  # and the latest
    drafts: Any  # the room that is left empty for a round's own tokens


@dataclass(frozen=True, kw_only=True)
class TwoCachePolicy(Policy):
    """The settings that `Speculative` and `Retrieval` share. `budget` is the small cache's."""

    sinks: int = 2
    # Where the full cache is kept; None: on the device, if it fits there. One that is on the host
    # stays there in later turns, and under a mesh each host holds all of it. The device then holds
    # the small cache, two blocks for each row, and in a pass one layer's attention weights.
    full_cache: Literal["device", "host"] | None = None
    # The full cache's own dtype; None: the `cache_dtype`; "float32": not quantised.
    full_cache_dtype: str | None = None
    successors: int = 16  # how many slots after an attended one inherit its score
    block: int = 512  # slots that are copied from the host at a time

    checks_drafts: ClassVar[bool]  # whether a draft is kept only if the full cache agrees
    weight_of_all_heads: ClassVar[float] = 0  # in `score`, beside a head's own attention

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.full_cache not in (None, *_PLACES):
            raise KvlabError(unknown("full_cache", str(self.full_cache), _PLACES))
        if self.allocation != "uniform":
            raise KvlabError(f"{self.name} gives every head the same budget. Drop --allocation.")
        check_cache_dtype(self.full_dtype(None))
        check_count("successors", self.successors, least=0)
        check_number("successors", self.successors, 0, 4 * MAX_ROUND)
        check_count("block", self.block)

    def score(self, slots: Slots) -> Scores:
        """Scores a slot by its own attention, or by what it inherits from one just before it.

        A model that copies attends to one token now and to the following ones next, and those have
        had no attention yet. A slot passes on the square of its attention, so that only sharp
        peaks spread. The attention sinks pass on nothing. `slots.memory` is that square's mean
        over all layers and heads, since a passage that some have found may be needed by others.
        """
        peaks = slots.rating**2 + self.weight_of_all_heads * slots.memory
        rating = jnp.where(slots.positions < max(self.sinks, 1), 0, peaks)
        padded, best = jnp.pad(rating, ((0, 0), (0, 0), (self.successors, 0))), slots.rating
        for distance in range(1, self.successors + 1):
            best = jnp.maximum(
                best, _INHERITED**distance * padded[..., self.successors - distance : -distance]
            )
        return best

    def default_window(self, room: Any) -> Any:
        return clip(room // 8, 1, None)

    def full_dtype(self, cache_dtype: str | None) -> str | None:
        """Returns the cache dtype of the full cache, given that of the small one."""
        return None if self.full_cache_dtype == "float32" else self.full_cache_dtype or cache_dtype

    @property
    def most_drafts(self) -> int:
        """The most tokens that a round draws from the small cache."""
        raise NotImplementedError

    def division(self, prompt_lengths: np.ndarray, budgets: np.ndarray | None = None) -> Division:
        """Divides each row's budget. `budgets` replace the policy's own."""
        limits = np.broadcast_arrays(*limits_with(self, budgets, prompt_lengths), prompt_lengths)
        budget, first, window = (x.clip(0, 2**30).astype(np.int32) for x in limits[:3])
        drafts = self._room_for_drafts(budget - first - window).clip(0, self.most_drafts)
        return Division(budget, first, window, drafts)

    def _room_for_drafts(self, spare: np.ndarray) -> np.ndarray:
        return spare // 2


@register("speculative")
@dataclass(frozen=True, kw_only=True)
class Speculative(TwoCachePolicy):
    """Drafts from the small cache and checks against the full one, so that no token changes.

    As in TriForce (Sun et al., arXiv 2404.11912) and MagicDec (Chen et al., arXiv 2408.11049).

    `budget` is the small cache's, and the default window is an eighth of it.
    """

    draft: int = 8  # the most tokens that are drafted for one check
    adapt: bool = True  # whether to draft fewer, or none, where that is faster

    checks_drafts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("draft", self.draft)
        check_number("draft", self.draft, 1, MAX_ROUND - 1)
        check_switch("adapt", self.adapt)

    @property
    def most_drafts(self) -> int:
        return self.draft

    def check_prompt(self, length: int) -> None:
        """Accepts any prompt. Where the budget leaves no room, nothing is drafted."""


@register("retrieval")
@dataclass(frozen=True, kw_only=True)
class Retrieval(TwoCachePolicy):
    """Decodes from a small cache that the question chooses, and chooses again at an interval.

    `budget` is the small cache's. The default window is a quarter of it, up to 32, and should hold
    the question.

    It streams its text a round at a time.
    """

    full_cache: Literal["device", "host"] | None = "host"
    # Tokens from one choice to the next, up to 64; None: 16, or fewer with a budget below 42.
    interval: int | None = None

    checks_drafts = False
    weight_of_all_heads = 48

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interval is not None:
            check_count("interval", self.interval, least=2)
            check_number("interval", self.interval, 2, MAX_ROUND)

    @property
    def most_drafts(self) -> int:
        return (self.interval or _DEFAULT_INTERVAL) - 1  # the pass itself gives the last token

    def default_window(self, room: Any) -> Any:
        return clip(room // 4, 1, 32)  # enough for a short question

    def check_prompt(self, length: int) -> None:
        budget, first, window = self.limits(length)
        room = self.most_drafts if self.interval else 2
        if first + window + room > budget:
            raise KvlabError(
                f"A budget of {budget} cannot hold the first {first} tokens, a window of {window} "
                f"and {room} new ones. Raise --budget, or lower --sinks, --window or the interval."
            )

    def _room_for_drafts(self, spare: np.ndarray) -> np.ndarray:
        return spare if self.interval else spare // 2
