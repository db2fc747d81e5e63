"""The settings of rotary positions."""

import dataclasses
from typing import Literal

from pydantic.dataclasses import dataclass

from kvlab.configs.fields import RULES, Count, NonNegative, Positive
from kvlab.errors import KvlabError


@dataclass(frozen=True, kw_only=True, config=RULES)
class RopeScaling:
    """Stretches RoPE beyond the training length. The names are those of transformers."""

    kind: Literal["none", "linear", "llama3", "yarn"] = "none"
    factor: Positive = 1.0
    original_context: Count = 4096
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn, from here on
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: NonNegative = 0.0
    mscale_all_dim: NonNegative = 0.0
    attention_factor: Positive | None = None

    def __post_init__(self) -> None:
        if self.kind == "none" and self.factor != 1:
            raise KvlabError("rope_scaling.factor has no effect until rope_scaling.kind is set.")
        if self.low_freq_factor >= self.high_freq_factor:
            raise KvlabError("rope_scaling.low_freq_factor must be below high_freq_factor.")


@dataclasses.dataclass(frozen=True)
class Rope:
    base: float
    share: float = 1.0  # of a vector's channels, from the first
    scaling: RopeScaling = dataclasses.field(default_factory=RopeScaling)
    # A head's width, and for each pair the pair of that head whose frequency it takes.
    borrowed: tuple[int, tuple[int, ...]] | None = None

    def rotated(self, width: int) -> int:
        return width if self.borrowed else int(width * self.share) // 2 * 2
