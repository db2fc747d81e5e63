"""The interface of a policy. A policy only scores slots; shared code does the evicting."""

import abc
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.configs.fields import check_count
from kvlab.configs.registry import Registry
from kvlab.errors import KvlabError

Scores = Float[Array, "batch group slot"]
PerRow = Int[Array, "batch 1 1"]


@dataclass(frozen=True)
class Slots:
    """One layer's cache as a policy sees it. A group is a set of heads that share a choice.

    Slots are in the order of their tokens for a policy that needs "queries", and in any order
    otherwise. Evidence that the policy did not ask for is None.
    """

    positions: Int[Array, "batch group slot"]
    tokens: Int[Array, "batch group slot"]
    filled: Bool[Array, "batch 1 slot"]
    protected: Bool[Array, "batch group slot"]  # sinks, window and question stay in any case
    now: PerRow  # the position of the token that needs room
    budget: PerRow
    mass: Any  # "mass": all the attention that each slot has received
    rating: Any  # "rating": what `rate` said of each token
    keys: Any  # "keys": [batch, group, key head, slot, key]
    logits: Any  # "queries": of the last `queries_kept` tokens, [batch, group, head, query, slot]


@dataclass(frozen=True, kw_only=True)
class Policy(abc.ABC):
    """Keeps a cache within `budget`: the most tokens that a step attends to, its own included."""

    budget: int
    sinks: int = 0  # the first tokens
    window: int | None = None  # the latest tokens; None: the policy's own default
    beyond_prompt: bool = False  # whether each row's budget is its prompt plus `budget`

    needs: ClassVar[frozenset[str]] = frozenset()
    keeps_prompt: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_count("budget", self.budget, least=2)
        check_count("sinks", self.sinks, least=0)
        check_count("window", 0 if self.window is None else self.window, least=0)

    @abc.abstractmethod
    def score(self, slots: Slots) -> Scores:
        """The highest stay, and of equals the newer."""

    def default_window(self, room: Any) -> Any:
        """`room` is the budget, less the prompt if the policy keeps that."""
        return 0

    @property
    def at_once(self) -> int | None:
        """How many slots an eviction frees. None: `keep` decides."""
        return 1

    def keep(self, slots: Slots) -> PerRow:
        """How many slots stay."""
        return slots.budget - (self.at_once or 1)

    @property
    def queries_kept(self) -> int:
        return 0

    @property
    def moves_sinks(self) -> bool:
        return False

    def begin(self, model: Any, batch: int) -> Any:
        """Checks the model, and returns the pytree that `rate` starts from."""
        return None

    def rate(
        self, memory: Any, hidden: Array, tokens: Array, in_prompt: bool
    ) -> tuple[Float[Array, "batch time"], Any]:
        """Judges tokens once, as they are fed, from the model's last hidden state."""
        return jnp.zeros(tokens.shape), memory

    @property
    def name(self) -> str:
        names = (name for name, kind in POLICIES.items() if kind is type(self))
        return next(names, type(self).__name__)

    def identity(self) -> list[Any]:
        """All that decides its choices, so that saved answers are reused only for the same."""
        if not type(self).__module__.startswith("kvlab."):  # a user's own may have been edited
            with contextlib.suppress(OSError, TypeError):
                return [repr(self), inspect.getsource(type(self))]
        return [repr(self)]

    def limits(self, prompt_length: Any) -> tuple[Any, Any, Any]:
        """A row's budget, how many of its first tokens stay, and how many of its latest."""
        budget = self.budget + self.beyond_prompt * prompt_length
        question = self.keeps_prompt * prompt_length
        window = self.default_window(budget - question) if self.window is None else self.window
        return budget, question + (self.sinks - question) * (self.sinks > question), window

    def check_prompt(self, length: int) -> None:
        budget, first, window = self.limits(length)
        if first + max(window, 1) > budget:
            kind = "question" if self.keeps_prompt and length >= self.sinks else "sinks"
            raise KvlabError(
                f"A budget of {budget} cannot hold the {kind} ({first} tokens) and a window of "
                f"{max(window, 1)}. Raise --budget by at least {first + max(window, 1) - budget}, "
                "or lower --sinks or --window."
            )


POLICIES = Registry[Policy]("policy", reserved=("full",))
_Kind = TypeVar("_Kind", bound=type[Policy])


def register(name: str) -> Callable[[_Kind], _Kind]:
    """A class decorator that makes a policy available as `--policy NAME`."""

    def add(policy: _Kind) -> _Kind:
        POLICIES.add(name, policy)
        return policy

    return add
