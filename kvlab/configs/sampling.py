"""A model's default sampling settings."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from kvlab.configs.fields import RULES, CountOrZero, NonNegative, Positive

_Token = Annotated[CountOrZero, Field(lt=2**31)]


@dataclass(frozen=True, kw_only=True, config=RULES)
class SamplingConfig:
    """The sampling settings that generation uses unless a call overrides them."""

    temperature: NonNegative = 0.0  # 0: greedy
    top_k: CountOrZero = 0  # 0: no limit
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    repetition_penalty: Positive = 1.0
    stop_tokens: tuple[CountOrZero, ...] = ()  # if empty, the tokenizer's EOS token
    min_p: Annotated[NonNegative, Field(le=1)] = 0.0  # a share of the largest probability
    suppress_tokens: tuple[_Token, ...] = ()
    begin_suppress_tokens: tuple[_Token, ...] = ()  # only as the first new token
    min_new_tokens: Annotated[CountOrZero, Field(lt=2**31)] = 0  # before any stop token
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    # A checkpoint's settings that kvlab cannot apply, as KEY=JSON. Generation refuses them.
    unsupported: tuple[Annotated[str, Field(pattern=r"^\w+=")], ...] = ()

    def plain(self) -> "SamplingConfig":
        """Returns only the temperature, top-k, top-p, repetition penalty and stop tokens."""
        kept = ("temperature", "top_k", "top_p", "repetition_penalty", "stop_tokens")
        return SamplingConfig(**{name: getattr(self, name) for name in kept})
