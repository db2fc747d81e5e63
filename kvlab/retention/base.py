"""The interface of a KV cache eviction policy. A policy scores slots; shared code evicts them."""

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, Literal, Self, TypeVar, cast, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention import SoftmaxAttention
from kvlab.attention.summary import SummaryWeights
from kvlab.configs.fields import check_count
from kvlab.configs.registry import Registry
from kvlab.errors import KvlabError, shown, unknown
from kvlab.retention.budgets import SHARE_STEPS, is_share, tokens_in

Scores = Float[Array, "batch group slot"]
PerRow = Int[Array, "batch 1 1"]
Allocation = Literal["uniform", "layer", "head"]


@dataclass(frozen=True)
class Slots:
    """One layer's KV cache as an eviction policy sees it, with one slot per cached token.

    A group is a set of heads that must keep the same tokens. Slots are in token order for a policy
    that needs "queries", and in any order otherwise. A statistic that is not named in the policy's
    `needs` is None.
    """

    positions: Int[Array, "batch group slot"]  # each token's place in its sequence
    tokens: Any  # their ids, which a lean cache dtype does not store for kvlab's own policies
    # Which slots hold a token. It has one group, unless heads have their own budgets.
    filled: Bool[Array, "batch #group slot"]
    protected: Bool[Array, "batch group slot"]  # never evicted: sinks, window and kept prompt
    now: PerRow  # the position of the token about to be added
    budget: PerRow  # with an allocation, the mean of the heads' own
    mass: Any  # "mass": the cumulative attention that each slot has received
    rating: Any  # "rating" or "layer_rating": what `Policy.rate` or `rate_layer` gave each token
    keys: Any  # "keys": [batch, group, key head, slot, key]
    logits: Any  # "queries": of the last `queries_kept` tokens, [batch, group, head, query, slot]
    values: Any = None  # "values": [batch, group, key head, slot, value]
    config: Any = None  # the layer's `AttentionConfig`
    memory: Any = None  # what `Policy.begin` returned, as `rate` and `layer_memory` left it
    prompt_length: Any = 0  # each row's, as [batch, 1, 1]
    # "query_moments": the mean [batch, group, key head, head, key] and covariance [..., key, key]
    # of all queries since the sinks, scaled and before RoPE
    query_moments: Any = None
    # Beside `logits`, if the layer has them: [1, group, head, 1, 1]. Attention masses then sum to
    # less than 1, as do SnapKV's and TOVA's weights. R-KV and Expected Attention normalise over the
    # evictable tokens alone.
    sink_logits: Any = None
    # For a policy that rewrites: what is added to each slot's logits, [batch, group, slot].
    bias: Any = None
    # For such a policy: the floats that the layer caches, by name, each [batch, group, stored head,
    # slot, width].
    entries: Any = None

    @property
    def layer(self) -> int:
        """The layer's index. A policy that reads it is compiled for each layer."""
        return self.config.index


@dataclass(frozen=True, kw_only=True)
class Rewrite:
    """New contents for a layer's slots, each shaped as in `Slots`. What is left out stays as it is.

    `keys` and `values` suit a variant that caches them whole, such as GQA. `entries` suits all.

    Only the changed vectors of kept slots are stored, so a quantised cache does not drift. Averaged
    entries give averaged keys and values only where the variant expands them linearly, which
    `qk_norm` under MLA or LRKV does not. Under LRKV's `rebuild` form, a merged key takes the kept
    token's position, and each step expands a layer's keys in place of its kernel.
    """

    keys: Array | None = None  # after RoPE
    values: Array | None = None
    entries: Mapping[str, Array] | None = None  # any of the arrays that the variant caches, by name
    # Added to each slot's logit for every later query. It starts at 0, is clipped to ±10,000, and
    # takes 4 bytes for each slot and group.
    bias: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Policy(abc.ABC):
    """The base class of eviction policies, which keep a KV cache within `budget` tokens.

    The budget is the most tokens that a decode step attends to, its own token included. A
    budget below 1 is that share of the prompt, the document or the scored text.

    A layer with a sliding window keeps that window, whatever the budget. In a conversation, a kept
    prompt is all that came before the current reply. A head never stores more tokens than the
    sequence has, and what it leaves unused goes to no other.
    """

    # The most tokens that a decode step attends to; below 1, a share of the prompt, the document or
    # the scored text.
    budget: int | float
    sinks: int = 0  # attention sinks: this many first tokens are never evicted
    # This many latest tokens are never evicted; None: the policy's default.
    window: int | None = None
    beyond_prompt: bool = False  # whether each row's budget is its prompt plus `budget`
    # Whether the prompt is never evicted. It counts towards the budget. None means the policy's
    # default, which is True only for DynTS.
    keep_prompt: bool | None = None
    # "uniform" gives all heads the same budget. "layer" gives each layer its own, and "head" each
    # KV head, with `budget` as their mean.
    allocation: Allocation = "uniform"

    needs: ClassVar[frozenset[str]] = frozenset()  # the statistics of `Slots` to collect
    keeps_prompt: ClassVar[bool] = False  # the default of `keep_prompt`
    # Whether scores compare across heads and layers, so that `allocation` can divide the budget by
    # them.
    scores_compare: ClassVar[bool] = False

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
        """Returns a score per slot. The lowest are evicted first, and on a tie the older token.

        A NaN score raises an error in `generate`, and gives NaN logits in your own loop.
        """

    def rewrite(self, slots: Slots, evicted: Bool[Array, "batch group slot"]) -> Rewrite:
        """Returns new contents for the slots that stay, just before the `evicted` ones are freed.

        A policy that overrides it can merge evicted tokens into kept ones, and stores a bias.
        """
        return Rewrite()

    @property
    def rewrites(self) -> bool:
        return type(self).rewrite is not Policy.rewrite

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
        """Checks that the model suits the policy, and returns the initial state for `rate`.

        It may hold any arrays that the policy needs, such as a scorer's weights, which `score`
        reads as `slots.memory`. Whatever `rate` changes in it must have the batch as its first
        axis.
        """
        return None

    def rate(
        self, memory: Any, hidden: Array, tokens: Array, in_prompt: bool
    ) -> tuple[Float[Array, "batch time"], Any]:
        """Rates new tokens from their final hidden states, and returns the updated state too."""
        return jnp.zeros(tokens.shape), memory

    @property
    def rates_hidden_states(self) -> bool:
        return type(self).rate is not Policy.rate

    @property
    def reread_piece(self) -> int:
        """How many tokens of a prompt the model repeats at a time to rate them, if it does."""
        return 0

    @property
    def cuts_after_last_layer(self) -> bool:
        """Whether no layer's share of a prompt can be cut before the last layer has run."""
        return self.rates_hidden_states or self.reread_piece > 0

    def summary_weights(self, memory: Any) -> SummaryWeights | None:
        """Returns, from a `layer_memory`, the weights of a summary of the evicted tokens."""
        return None

    @property
    def evicts_in_place(self) -> bool:
        """Whether a decode step frees exactly one slot, and the slots may be in any order."""
        frees_one = self.at_once == 1 and type(self).keep is Policy.keep
        return frees_one and "queries" not in self.needs

    def layer_memory(self, memory: Any, layer: int) -> Any:
        """Returns the arrays that `rate_layer` and `score` get as their memory in this layer.

        They are data, so unlike `slots.layer` they let equal layers share one compiled program.
        """
        return memory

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


STATISTICS = ("mass", "rating", "layer_rating", "queries", "query_moments", "keys", "values")
MAX_QUERIES_KEPT = 1 << 12  # each eviction holds their logits for every slot and head


def check_number(name: str, value: Any, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and lowest <= value <= highest):  # type: ignore[operator]
        raise KvlabError(
            f"{name} must be at least {lowest:,} and at most {highest:,}, not {shown(value)}."
        )


def check_switch(name: str, value: Any) -> None:
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise KvlabError(f"{name} must be True or False, not {shown(value)}.")


def check_fields(kind: Any) -> None:
    """Refuses a policy that annotates settings without @dataclass, which would ignore them."""
    class_variables = kind.__dataclass_fields__.keys() - {x.name for x in dataclasses.fields(kind)}
    for owner in (x for x in kind.__mro__ if "__dataclass_fields__" not in vars(x)):
        if not hasattr(owner, "__dataclass_fields__"):  # a mixin, which is no policy
            continue
        annotated = inspect.get_annotations(owner).items()
        if fields := [
            x for x, y in annotated if "ClassVar" not in str(y) and x not in class_variables
        ]:
            raise KvlabError(
                f"{owner.__name__} declares {', '.join(fields)}, but is not a dataclass, so "
                "they are not its settings. Decorate it with @dataclass(frozen=True, kw_only=True)."
            )


def check_needs(policy: Policy) -> None:
    """Refuses statistics that are unknown, or that cannot be collected for this policy."""
    name = type(policy).__name__
    if not isinstance(policy.needs, set | frozenset):
        raise KvlabError(f'{name}.needs must be a set, such as frozenset({{"mass"}}).')
    if strangers := policy.needs - set(STATISTICS):
        raise KvlabError(f"In {name}.needs: {unknown('statistic', min(strangers), STATISTICS)}")
    if {"rating", "layer_rating"} <= policy.needs:
        raise KvlabError(
            f'{name} needs both "rating" and "layer_rating", but a slot has one rating. Remove one.'
        )
    if "queries" in policy.needs and policy.queries_kept < 1:
        raise KvlabError(
            f'{name} needs "queries", but keeps none. Override its property `queries_kept` with '
            "the number of latest queries to score with."
        )
    if policy.rewrites and policy.moves_sinks:
        raise KvlabError(
            f"{name} rewrites slots, and moving its sinks would undo that. Leave out --by-slot."
        )
    if policy.queries_kept > MAX_QUERIES_KEPT:
        raise KvlabError(
            f"{name} would store {policy.queries_kept:,} queries, and the limit is "
            f"{MAX_QUERIES_KEPT:,}. Lower --window."
        )


def evicting_layers(model: Any) -> dict[int, SoftmaxAttention]:
    """Returns the softmax layers without a sliding window, whose caches grow, by their index."""
    layers = enumerate(block.attention for block in model.blocks)
    return {i: x for i, x in layers if isinstance(x, SoftmaxAttention) and not x.config.window}
