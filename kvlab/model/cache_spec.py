"""`CacheSpec`: the kind of cache that a model decodes from, and the bytes that it takes."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from kvlab.attention import Attention, SlotCache, SoftmaxAttention
from kvlab.attention.cache.headwise import HeadwiseCache
from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.errors import KvlabError
from kvlab.model.allocation import shares_for
from kvlab.model.memory import bytes_of
from kvlab.model.split import FlatModule, split
from kvlab.parallel.sharding import constrain, follows_mesh, per_row_axes
from kvlab.retention import Policy
from kvlab.retention.base import evicting_layers
from kvlab.retention.budgets import Shares, head_budgets
from kvlab.retention.state import RatingMemory, check_rewrite, empty_layer, empty_small_layer
from kvlab.retention.statistics import Observed
from kvlab.retention.two_caches import TwoCachePolicy

Capacities = int | np.ndarray  # numbers of slots, which broadcast to [layer, group]
HeadCapacities = tuple[tuple[int, ...], ...]  # by layer; empty for a state of a fixed size
_POSITION_BYTES = 4  # of each row's next position
_POLICY_FLAG_BYTES = 6  # of a `PolicyState`'s prompt length and two flags


class LayerSpec(NamedTuple):
    """How one layer's cache grows. The defaults describe a state of a fixed size."""

    slot_bytes: int = 0
    groups: int = 0  # of heads that have their own capacity; 1 if all share their slots
    window: int = 0  # the sliding window, if it has one
    pool: int | None = None  # with budgets by head: the last layer whose slots are in its pool
    stays_whole: bool = False  # whether a policy keeps all of its tokens, and chooses from them


@dataclass(frozen=True)
class CacheSpec:
    """Describes a model's cache under an eviction policy and a cache dtype, at any size.

    It is hashable, and is the static part of a `Cache`. Make one with `CacheSpec.of`.
    """

    policy: Policy | None
    cache_dtype: str | None
    shares: Shares | None  # of the budget, unless all layers and heads have the same
    layers: tuple[LayerSpec, ...] = field(hash=False)
    fixed_bytes: int = field(compare=False)  # of a row, apart from its slots
    # What `Policy.begin` returned, kept because it may have read and verified a predictor.
    initial_memory: RatingMemory | None = field(default=None, compare=False, repr=False)
    # Under a policy that keeps the full cache: the small one that it chooses from that.
    small: "CacheSpec | None" = field(default=None, compare=False)
    has_summary: bool = False  # whether the policy keeps a summary of what it evicts
    shared_bytes: int = field(default=0, compare=False)  # of all rows, such as a scorer's weights

    @classmethod
    def of(
        cls, model: Any, policy: Policy | None = None, cache_dtype: str | None = None, rows: int = 1
    ) -> "CacheSpec":
        """Checks that the policy and the dtype suit the model. It allocates no cache.

        The policy's initial state is made for `rows` rows. That of one row serves any number.
        """
        check_policy(model, policy)
        if check_cache_dtype(cache_dtype) and not softmax_layers(model):
            raise KvlabError(
                "This model has no softmax layer, so it has no KV cache to quantise. Leave out "
                "--cache-dtype."
            )
        evicts = policy and not isinstance(policy, TwoCachePolicy)
        memory = RatingMemory.begin(policy, model, rows) if policy and evicts else None
        for layer in {type(x.attention): x.attention for x in model.blocks}.values():
            if not type(layer).__module__.startswith("kvlab."):
                _require_rows(layer)
        if policy and memory and policy.rewrites:
            check_rewrite(model, policy, memory.value, rows)
        summarises = bool(policy and memory) and _has_summary(model, policy, memory)
        static = policy, cache_dtype, 1, summarises
        each = [x.run(_empty_shapes, static) for x in split(model).layers]
        if policy and not evicts:
            return cls._of_two_caches(model, policy, cache_dtype, [state for state, _ in each])
        layers = _layer_specs([state for state, _ in each])
        fixed = _fixed_bytes(each, layers)
        if memory:
            fixed += _POLICY_FLAG_BYTES + bytes_of(memory.per_row) // rows
        shares, shared = shares_for(model, policy), bytes_of(memory.shared if memory else ())
        return cls(policy, cache_dtype, shares, layers, fixed, memory, None, summarises, shared)

    @classmethod
    def _of_two_caches(
        cls, model: Any, policy: Policy, cache_dtype: str | None, states: list[Any]
    ) -> "CacheSpec":
        whole, parts = evicting_layers(model), split(model).layers
        if any(type(x).tapped is not SoftmaxAttention.tapped for x in whole.values()):
            raise KvlabError(f"{policy.name} cannot serve a variant that overrides `tapped`.")
        chosen = [
            parts[i].run(_small_shapes, cache_dtype) if i in whole else x
            for i, x in enumerate(states)
        ]
        layers = _layer_specs(chosen)
        small = cls(None, cache_dtype, None, layers, _fixed_bytes(chosen, layers))
        layers = tuple(
            x._replace(stays_whole=i in whole) for i, x in enumerate(_layer_specs(states))
        )
        return cls(policy, cache_dtype, None, layers, _fixed_bytes(states, layers), None, small)

    @property
    def eviction(self) -> Policy | None:
        """The policy, unless it is one that keeps the full cache."""
        return None if self.small else self.policy

    def require_one_cache(self) -> None:
        """Refuses a policy whose rounds a decode loop of the user's own would not run."""
        if self.policy and self.small:
            raise KvlabError(
                f"{self.policy.name} decodes several tokens at a time, so init_cache, prefill and "
                "decode_step cannot run it. Use generate or chat."
            )

    @property
    def is_exact(self) -> bool:
        """Whether it keeps every token as the model computed it."""
        return self.policy is None and self.cache_dtype is None

    def budgets(self, prompt_lengths: Any, row_budgets: Any = None) -> Any:
        """Returns the most tokens that each row may keep, as [row, layer or 1, group or 1].

        A sliding window is its layer's budget. `row_budgets` replace the policy's own.
        """
        budgets = np.full((len(prompt_lengths), 1, 1), np.iinfo(np.int32).max)
        if self.eviction is not None:
            budgets = head_budgets(self.policy, self.shares, prompt_lengths, row_budgets)
        windows = np.array([[x.window] for x in self.layers], np.int32)
        return budgets * (windows == 0) + windows if windows.any() else budgets

    def bytes_for(self, tokens: Capacities, prompt_length: int | None = None) -> int:
        """Returns the bytes that one sequence of this many tokens needs, after eviction.

        By default all of the tokens are its prompt.
        """
        budgets = self.budgets(np.array([prompt_length or tokens]))[0]
        return self.row_bytes(np.minimum(tokens, budgets))

    def row_bytes(self, capacities: Capacities) -> int:
        """Returns the bytes of one row with these capacities, without the policy's predictor."""
        each = zip(self.layers, self.head_capacities(capacities), strict=True)
        return self.fixed_bytes + sum(layer.slot_bytes * sum(slots) for layer, slots in each)

    def whole_bytes(self, capacities: Capacities) -> int:
        """Returns the part of `row_bytes` that a policy may keep on the host."""
        each = zip(self.layers, self.head_capacities(capacities), strict=True)
        return sum(layer.slot_bytes * sum(slots) for layer, slots in each if layer.stays_whole)

    def both_bytes(self, tokens: int, budget: int) -> int:
        """Returns the bytes of one row's full cache and small one, under a policy that has both."""
        assert self.small is not None
        small = [[min(tokens, budget) if x.stays_whole else tokens] for x in self.layers]
        return self.row_bytes(tokens) + self.small.row_bytes(np.array(small))

    def head_capacities(self, capacities: Capacities) -> HeadCapacities:
        """Returns each layer's capacities by head, within its sliding window."""
        shape = (len(self.layers), max(1, *(x.groups for x in self.layers)))
        each = zip(self.layers, np.broadcast_to(capacities, shape).tolist(), strict=True)
        return tuple(tuple(min(n, x.window or n) for n in row[: x.groups]) for x, row in each)

    def empty_layers(self, model: Any, batch: int) -> list[tuple[Any, Observed | None]]:
        """Returns each layer's state with one empty slot, and what the policy observes there."""
        static = self.policy, self.cache_dtype, batch, self.has_summary
        return [x.run(_empty_layer, static) for x in split(model).layers]


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
@follows_mesh
def _empty_layer(
    part: FlatModule, static: tuple[Policy | None, str | None, int, bool]
) -> tuple[Any, Any]:
    policy, cache_dtype, batch, has_summary = static
    state = empty_layer(part.module.attention, batch, 1, policy, cache_dtype, has_summary)
    return jax.tree.map(lambda x: constrain(x, per_row_axes(x)), state)


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
@follows_mesh
def _small_layer(part: FlatModule, cache_dtype: str | None) -> SlotCache:
    return empty_small_layer(part.module.attention, 1, 1, cache_dtype)


_empty_shapes, _small_shapes = _empty_layer.eval_shape, _small_layer.eval_shape


def _has_summary(model: Any, policy: Any, memory: Any) -> bool:
    if type(policy).summary_weights is Policy.summary_weights:
        return False
    first = policy.layer_memory(memory.value, min(evicting_layers(model)))
    return policy.summary_weights(first) is not None


def _fixed_bytes(states: Any, layers: tuple[LayerSpec, ...]) -> int:
    """Returns the bytes of a row apart from its slots, given its layers with one slot each."""
    return bytes_of(states) - sum(x.slot_bytes * x.groups for x in layers) + _POSITION_BYTES


def _layer_specs(states: list[Any]) -> tuple[LayerSpec, ...]:
    """Layers with budgets by head share a pool if their slots have the same types."""
    each = enumerate(states)
    types = {i: str((x.parts, x.stats, x.formats)) for i, x in each if isinstance(x, HeadwiseCache)}
    pools = {kind: index for index, kind in types.items()}

    def spec(index: int, state: Any) -> LayerSpec:
        if not isinstance(state, SlotCache):
            return LayerSpec()
        window, pool = getattr(state, "window", 0), pools.get(types.get(index, ""))
        return LayerSpec(state.slot_bytes, len(state.head_capacities), window, pool)

    return tuple(spec(*x) for x in enumerate(states))


def _require_rows(layer: Attention) -> None:
    """Refuses a variant whose state could not be copied or replaced row by row."""

    def fixed_shapes(size: int) -> list[tuple[int, ...]]:
        state = jax.eval_shape(lambda x: x.init_cache(size, size), layer)
        if isinstance(state, SlotCache):
            state = {x: y for x, y in vars(state).items() if isinstance(y, jax.ShapeDtypeStruct)}
            del state["positions"]
        return [x.shape for x in jax.tree.leaves(state)]

    each = zip(fixed_shapes(1), fixed_shapes(2), strict=True)
    if not all(one[:1] == (1,) and two == (2, *one[1:]) for one, two in each):
        raise KvlabError(
            f"{type(layer).__name__}.init_cache must return a SlotCache, or arrays whose first "
            "axis is the batch and whose size does not depend on the capacity. Give each array a "
            "batch axis, and keep what grows with the tokens in a SlotCache."
        )


def softmax_layers(model: Any) -> dict[int, SoftmaxAttention]:
    """Returns the attention layers that have a KV cache, by their index."""
    layers = {index: block.attention for index, block in enumerate(model.blocks)}
    return {index: x for index, x in layers.items() if isinstance(x, SoftmaxAttention)}


def require_softmax(model: Any) -> None:
    if not softmax_layers(model):
        raise KvlabError(
            "This model has no softmax layer, so its state never grows and there is nothing to "
            "evict. Use it without a policy."
        )


def require_evicting_layers(model: Any) -> None:
    require_softmax(model)
    if not evicting_layers(model):
        raise KvlabError(
            f"Each softmax layer of this model keeps only its window of {model.config.window_size} "
            "tokens, and a policy applies to layers without one. Use it without a policy."
        )


def check_policy(model: Any, policy: Policy | None, prompt_lengths: Iterable[int] = ()) -> None:
    """Refuses a policy that does not suit the model, or whose budget cannot hold such prompts."""
    if policy is None:
        return
    if not isinstance(policy, Policy):
        raise KvlabError(f"Expected a policy such as kvlab.H2O(budget=256), not {policy!r}.")
    try:
        hash(policy)
    except TypeError:
        raise KvlabError(
            f"The settings of {type(policy).__name__} must be hashable, since programs are "
            "compiled for them. Use a tuple in place of a list, and load arrays in `begin`."
        ) from None
    require_evicting_layers(model)
    for length in sorted(set(prompt_lengths), reverse=True):
        policy.check_prompt(int(length))
