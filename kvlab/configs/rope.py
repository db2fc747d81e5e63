"""The settings of rotary position embeddings (RoPE)."""

import dataclasses
import math
from typing import Literal

from pydantic.dataclasses import dataclass

from kvlab.configs.fields import RULES, Count, NonNegative, Positive
from kvlab.errors import KvlabError


@dataclass(frozen=True, kw_only=True, config=RULES)
class RopeScaling:
    """Settings that extend RoPE beyond the training length, named as in transformers."""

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

    def yarn_gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        """The factor by which YaRN multiplies the rotated channels."""
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1.0)


@dataclasses.dataclass(frozen=True)
class Rope:
    """The RoPE settings that one attention layer uses."""

    base: float
    share: float = 1.0  # the leading share of a vector's channels that is rotated
    scaling: RopeScaling = dataclasses.field(default_factory=RopeScaling)
    # For a converted model: the original head's width, and the index of each pair's frequency.
    borrowed: tuple[int, tuple[int, ...]] | None = None

    def rotated(self, width: int) -> int:
        """Returns how many of a vector's `width` channels are rotated."""
        return width if self.borrowed else int(width * self.share) // 2 * 2
