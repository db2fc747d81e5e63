"""The interface of a KV cache eviction policy. A policy scores slots; shared code evicts them."""

import abc
import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, TypeVar, cast, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention import SoftmaxAttention
from kvlab.configs.fields import check_count
from kvlab.configs.registry import Registry
from kvlab.errors import KvlabError, unknown
from kvlab.retention.budgets import SHARE_STEPS, is_share, tokens_in
from kvlab.retention.definition import check_fields, check_needs, check_number, check_switch

Scores = Float[Array, "batch group slot"]
PerRow = Int[Array, "batch 1 1"]
Allocation = Literal["uniform", "layer", "head"]

# A policy's repr names its saved answers, and answers that predate these settings must be found.
_UNSHOWN_DEFAULTS = {"keep_prompt": None, "allocation": "uniform"}


@dataclass(frozen=True)
class Slots:
    """One layer's KV cache as an eviction policy sees it, with one slot per cached token.

    A group is a set of heads that must keep the same tokens. Slots are in token order for a policy
    that needs "queries", and in any order otherwise. A statistic that is not named in the policy's
    `needs` is None.
    """

    positions: Int[Array, "batch group slot"]
    tokens: Int[Array, "batch group slot"]
    filled: Bool[Array, "batch #group slot"]  # with one group, unless heads have their own budgets
    protected: Bool[Array, "batch group slot"]  # never evicted: sinks, window and kept prompt
    now: PerRow  # the position of the token about to be added
    budget: PerRow  # with an allocation, the mean of the heads' own
    mass: Any  # "mass": the cumulative attention that each slot has received
    rating: Any  # "rating" or "layer_rating": what `Policy.rate` or `rate_layer` gave each token
    keys: Any  # "keys": [batch, group, key head, slot, key]
    logits: Any  # "queries": of the last `queries_kept` tokens, [batch, group, head, query, slot]
    values: Any = None  # "values": [batch, group, key head, slot, value]
    layer: int = 0  # its index in the model
    memory: Any = None  # what `Policy.begin` returned, as `rate` has left it
    prompt_length: Any = 0  # [batch, 1, 1]
    # "query_moments": the mean [batch, group, key head, head, key] and covariance [..., key, key]
    # of all queries since the sinks, scaled and before RoPE
    query_moments: Any = None
    sink_logits: Any = None  # beside `logits`, if the layer has them: [1, group, head, 1, 1]


@dataclass(frozen=True, kw_only=True)
class Policy(abc.ABC):
    """The base class of eviction policies, which keep a KV cache within `budget` tokens.

    The budget is the most tokens that a decode step attends to, its own token included. A
    budget below 1 is that share of the prompt, the document or the scored text.
    """

    budget: int | float
    sinks: int = 0  # attention sinks: this many first tokens are never evicted
    window: int | None = None  # this many latest tokens are never evicted; None: `default_window`
    beyond_prompt: bool = False  # whether each row's budget is its prompt plus `budget`
    keep_prompt: bool | None = None  # whether the prompt is never evicted; None: `keeps_prompt`
    allocation: Allocation = "uniform"  # how the budget is divided among layers and KV heads

    needs: ClassVar[frozenset[str]] = frozenset()
    keeps_prompt: ClassVar[bool] = False
    scores_compare: ClassVar[bool] = False  # whether scores compare across heads and layers

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__repr__ is Policy.__repr__:  # @dataclass replaces one that is only inherited
            cls.__repr__ = Policy.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        settings = (
            f"{x.name}={getattr(self, x.name)!r}"
            for x in fields(self)
            if x.repr
            and not (
                x.name in _UNSHOWN_DEFAULTS
                and getattr(self, x.name) == x.default == _UNSHOWN_DEFAULTS[x.name]
            )
        )
        return f"{type(self).__qualname__}({', '.join(settings)})"

    def __new__(cls, *_: Any, **__: Any) -> Self:
        check_fields(cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in fields(self):  # NumPy's narrow and unsigned integers would wrap around
            if isinstance(value := getattr(self, field.name), np.integer):
                object.__setattr__(self, field.name, int(value))
        if not is_share(self.budget):
            check_count("budget", cast(int, self.budget), least=2)
        elif self.beyond_prompt:
            raise KvlabError(
                "A budget below 1 is a share of the prompt. Leave out --beyond-prompt."
            )
        else:
            check_number(
                "A budget that is a share", self.budget, 1 / SHARE_STEPS, 1 - 1 / SHARE_STEPS
            )
        check_count("sinks", self.sinks, least=0)
        check_count("window", 0 if self.window is None else self.window, least=0)
        check_switch("beyond_prompt", self.beyond_prompt)
        check_switch("keep_prompt", self.protects_prompt)
        if self.allocation not in get_args(Allocation):
            raise KvlabError(unknown("allocation", str(self.allocation), get_args(Allocation)))
        check_needs(self)

    @abc.abstractmethod
    def score(self, slots: Slots) -> Scores:
        """Returns a score per slot. The lowest are evicted first, and on a tie the older token."""

    def default_window(self, room: Any) -> Any:
        """Returns the default number of recent tokens to protect from eviction.

        `room` is the budget, minus the prompt's length if the policy keeps the prompt.
        """
        return 0

    @property
    def protects_prompt(self) -> bool:
        """Whether the prompt is never evicted: `keep_prompt`, or else the class's default."""
        return self.keeps_prompt if self.keep_prompt is None else self.keep_prompt

    @property
    def at_once(self) -> int | None:
        """The number of tokens evicted at a time, or None if `keep` decides."""
        return 1

    def keep(self, slots: Slots) -> PerRow:
        """Returns how many slots each row retains after an eviction."""
        return slots.budget - (self.at_once or 1)

    @property
    def queries_kept(self) -> int:
        """The number of recent queries stored for scoring (the observation window)."""
        return 0

    @property
    def moves_sinks(self) -> bool:
        """Whether the attention sinks get new positions, next to the window, after an eviction."""
        return False

    def begin(self, model: Any, batch: int) -> Any:
        """Checks that the model suits the policy, and returns the initial state for `rate`."""
        return None

    def rate(
        self, memory: Any, hidden: Array, tokens: Array, in_prompt: bool
    ) -> tuple[Float[Array, "batch time"], Any]:
        """Rates new tokens from their final hidden states, and returns the updated state too."""
        return jnp.zeros(tokens.shape), memory

    def rate_layer(
        self,
        memory: Any,
        layer: SoftmaxAttention,
        inputs: Float[Array, "batch time width"],
        positions: Int[Array, "batch time"],
    ) -> Float[Array, "batch time group"]:
        """Rates new tokens for each group of one layer's heads, from that layer's normed inputs.

        A compiled step shares any projection of `inputs` with the layer, so `layer.compress` and
        `layer.queries` cost little here.
        """
        raise KvlabError(f'{type(self).__name__} needs "layer_rating", so define its `rate_layer`.')

    def budget_shares(self, model: Any) -> Sequence[Any] | None:
        """Returns, for `allocation`, a weight for each group of heads in each softmax layer.

        With None, a policy whose `scores_compare` gets its shares by scoring a short text.
        """
        return None

    @property
    def name(self) -> str:
        names = (name for name, kind in POLICIES.items() if kind is type(self))
        return next(names, type(self).__name__)

    def identity(self) -> list[Any]:
        """Returns everything that determines the evictions, as a key for saved answers."""
        if not type(self).__module__.startswith("kvlab."):  # a user's own may have been edited
            with contextlib.suppress(OSError, TypeError):
                return [repr(self), inspect.getsource(type(self))]
        return [repr(self)]

    def limits(self, prompt_length: Any) -> tuple[Any, Any, Any]:
        """Returns a row's budget, and how many first and latest tokens are never evicted."""
        budget = tokens_in(self.budget, prompt_length) + self.beyond_prompt * prompt_length
        question = self.protects_prompt * prompt_length
        window = self.default_window(budget - question) if self.window is None else self.window
        return budget, question + (self.sinks - question) * (self.sinks > question), window

    def check_prompt(self, length: int) -> None:
        """Refuses a prompt for which the protected tokens alone would exceed the budget."""
        budget, first, window = self.limits(length)
        if first + max(window, 1) > budget:
            kind = "question" if self.protects_prompt and length >= self.sinks else "sinks"
            raise KvlabError(
                f"A budget of {budget} cannot hold the {kind} ({first} tokens) and a window of "
                f"{max(window, 1)}. Raise --budget by at least {first + max(window, 1) - budget}, "
                "or lower --sinks or --window."
            )


POLICIES = Registry[Policy]("policy", reserved=("full",))
_Kind = TypeVar("_Kind", bound=type[Policy])


def register(name: str) -> Callable[[_Kind], _Kind]:
    """Returns a class decorator that makes a policy available as `--policy NAME`."""

    def add(policy: _Kind) -> _Kind:
        POLICIES.add(name, policy)
        return policy

    return add
