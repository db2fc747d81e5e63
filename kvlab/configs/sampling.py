"""A model's default sampling settings."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from kvlab.configs.fields import RULES, CountOrZero, NonNegative, Positive


@dataclass(frozen=True, kw_only=True, config=RULES)
class SamplingConfig:
    """The sampling settings that generation uses unless a call overrides them."""

    temperature: NonNegative = 0.0  # 0: greedy
    top_k: CountOrZero = 0  # 0: no limit
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    repetition_penalty: Positive = 1.0
    stop_tokens: tuple[CountOrZero, ...] = ()  # if empty, the tokenizer's EOS token
