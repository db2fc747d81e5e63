"""The bases of the policies whose scores cost too much to compute at every step."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from kvlab.configs.fields import check_count, check_counts
from kvlab.errors import KvlabError
from kvlab.retention.base import PerRow, Policy, Slots
from kvlab.retention.budgets import clip, is_share, limits_with


@dataclass(frozen=True, kw_only=True)
class PeriodicPolicy(Policy):
    """A policy that evicts `interval` tokens at a time.

    By default that is an eighth of the budget that a kept prompt leaves, and at most 128.
    """

    # How many tokens are evicted at a time; None: an eighth of the budget, up to 128.
    interval: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(interval=self.interval)

    @property
    def at_once(self) -> int | None:
        by_row = is_share(self.budget) or (self.protects_prompt and not self.beyond_prompt)
        return self.interval or (None if by_row else _usual_interval(self.budget))

    def keep(self, slots: Slots) -> PerRow:
        room = slots.budget - self.protects_prompt * slots.prompt_length
        return slots.budget - (self.at_once or _usual_interval(room))


def _usual_interval(budget: Any) -> Any:
    return clip(budget // 8, 1, 128)


@dataclass(frozen=True, kw_only=True)
class PoolingPolicy(Policy):
    """A policy that smooths its scores over `pool` neighbouring slots."""

    pool: int  # how many neighbouring tokens a score is pooled over

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("pool", self.pool)
        if self.pool % 2 == 0:
            raise KvlabError(f"pool must be odd, so that it has a centre, not {self.pool}.")

    def pooled(self, x: Array, combine: Any) -> Array:
        """Pools `x` over `pool` neighbouring slots, with zero padding at both ends."""
        shape = (1,) * (x.ndim - 1) + (self.pool,)
        return lax.reduce_window(x, 0.0, combine, shape, (1,) * x.ndim, "SAME")


@dataclass(frozen=True, kw_only=True)
class ObservingPolicy(PeriodicPolicy, PoolingPolicy):
    """A policy that scores with an observation window of queries, and evicts at intervals."""

    usual_window: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(window=self.window)

    def default_window(self, room: Any) -> Any:
        # Beside a kept prompt, a window of the whole budget would leave nothing to choose from.
        may_fill = self.beyond_prompt and not self.protects_prompt
        return clip(self.budget if may_fill else room // 4, 1, self.usual_window)

    @property
    def queries_kept(self) -> int:
        if is_share(self.budget):  # the most that any row's budget can ask for
            return self.window or self.usual_window
        return self.window or self.default_window(self.budget)

    def observation_window(self, slots: Slots) -> tuple[PerRow, Float[Array, "batch 1 query 1"]]:
        """Returns the window's first position, and each stored query's weight in a mean over it."""
        own = slots.budget if is_share(self.budget) else None  # a share may be of a scored text
        _, _, size = limits_with(self, own, slots.prompt_length)
        size = jnp.broadcast_to(size, slots.now.shape)[..., None]
        inside = jnp.arange(self.queries_kept)[:, None] >= self.queries_kept - size
        return slots.now - size[..., 0], inside / size
