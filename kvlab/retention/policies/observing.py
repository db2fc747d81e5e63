"""The base of SnapKV and R-KV, which score tokens by the attention from the latest queries."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jax import Array, lax

from kvlab.configs.fields import check_count
from kvlab.errors import KvlabError
from kvlab.retention.base import Policy


@dataclass(frozen=True, kw_only=True)
class ObservingPolicy(Policy):
    """A policy that scores with an observation window of queries, and evicts at intervals."""

    pool: int
    interval: int | None = None  # tokens between evictions; None: an eighth of the budget, to 128

    usual_window: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("pool", "interval", "window"):
            check_count(name, 1 if getattr(self, name) is None else getattr(self, name))
        if self.pool % 2 == 0:
            raise KvlabError(f"pool must be odd, so that it has a centre, not {self.pool}.")

    def default_window(self, room: Any) -> int:
        share = self.budget if self.beyond_prompt else self.budget // 4  # the prompt is extra
        return max(min(self.usual_window, share), 1)

    @property
    def queries_kept(self) -> int:
        return self.window or self.default_window(self.budget)

    @property
    def at_once(self) -> int:
        return self.interval or max(min(self.budget // 8, 128), 1)

    def pooled(self, x: Array, combine: Any) -> Array:
        """Pools `x` over `pool` neighbouring slots, with zero padding at both ends."""
        shape = (1,) * (x.ndim - 1) + (self.pool,)
        return lax.reduce_window(x, 0.0, combine, shape, (1,) * x.ndim, "SAME")
