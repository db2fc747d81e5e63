"""`CacheSpec`: the kind of cache that a model decodes from, and the bytes that it takes."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.attention import Attention, SlotCache, SoftmaxAttention
from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.errors import KvlabError
from kvlab.model.allocation import shares_for
from kvlab.model.memory import bytes_of
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention import Policy
from kvlab.retention.allocation import Shares, head_budgets
from kvlab.retention.layers import evicting_layers
from kvlab.retention.state import PolicyState, RatingMemory, empty_layer

Capacities = int | np.ndarray  # numbers of slots, which broadcast to [layer, group]
HeadCapacities = tuple[tuple[int, ...], ...]  # by layer; empty for a state of a fixed size


class LayerSpec(NamedTuple):
    """How one layer's cache grows. The defaults describe a state of a fixed size."""

    slot_bytes: int = 0
    groups: int = 0  # of heads that have their own capacity; 1 if all share their slots
    window: int = 0  # the sliding window, if it has one


@dataclass(frozen=True)
class CacheSpec:
    """Describes a model's cache under an eviction policy and a cache dtype, at any size.

    It is hashable, and is the static part of a `Cache`. Make one with `CacheSpec.of`.
    """

    policy: Policy | None
    cache_dtype: str | None
    shares: Shares | None  # of the budget, unless all layers and heads have the same
    layers: tuple[LayerSpec, ...] = field(compare=False)
    fixed_bytes: int = field(compare=False)  # of a row, apart from its slots
    # What `Policy.begin` returned, kept because it may have read and verified a predictor.
    initial_memory: RatingMemory | None = field(default=None, compare=False, repr=False)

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
        memory = RatingMemory.begin(policy, model, rows) if policy else None
        states, policy_state = _empty_states.eval_shape(model, policy, cache_dtype, 1)
        for layer in {type(x.attention): x.attention for x in model.blocks}.values():
            _require_rows(layer)
        layers = tuple(map(_layer_spec, states))
        fixed = bytes_of([states, policy_state]) - sum(x.slot_bytes * x.groups for x in layers)
        fixed += 4 + (bytes_of(memory.per_row) // rows if memory else 0)  # 4: the next position
        return cls(policy, cache_dtype, shares_for(model, policy), layers, fixed, memory)

    @property
    def is_exact(self) -> bool:
        """Whether it keeps every token as the model computed it."""
        return self.policy is None and self.cache_dtype is None

    def budgets(self, prompt_lengths: Any, row_budgets: Any = None) -> Any:
        """Returns the most tokens that each row may keep, as [row, layer or 1, group or 1].

        A sliding window is its layer's budget. `row_budgets` replace the policy's own.
        """
        budgets = np.full((len(prompt_lengths), 1, 1), np.iinfo(np.int32).max)
        if self.policy is not None:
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

    def head_capacities(self, capacities: Capacities) -> HeadCapacities:
        """Returns each layer's capacities by head, within its sliding window."""
        shape = (len(self.layers), max(1, *(x.groups for x in self.layers)))
        each = zip(self.layers, np.broadcast_to(capacities, shape).tolist(), strict=True)
        return tuple(tuple(min(n, x.window or n) for n in row[: x.groups]) for x, row in each)

    def empty_states(self, model: Any, batch: int) -> tuple[tuple[Any, ...], PolicyState | None]:
        """Returns each layer's state, with one empty slot, and the policy's without its memory."""
        return _empty_states(model, self.policy, self.cache_dtype, batch)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@follows_mesh
def _empty_states(
    model: Any, policy: Policy | None, cache_dtype: str | None, batch: int
) -> tuple[tuple[Any, ...], PolicyState | None]:
    each = [empty_layer(x.attention, batch, 1, policy, cache_dtype) for x in model.blocks]
    observed = {index: x for index, (_, x) in enumerate(each) if x is not None}
    zeros = functools.partial(jnp.zeros, batch)
    state = PolicyState(zeros(jnp.int32), zeros(bool), zeros(bool), observed, None)  # type: ignore[arg-type]
    return tuple(layer for layer, _ in each), policy and state


def _layer_spec(state: Any) -> LayerSpec:
    if not isinstance(state, SlotCache):
        return LayerSpec()
    return LayerSpec(state.slot_bytes, len(state.head_capacities), getattr(state, "window", 0))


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
    require_evicting_layers(model)
    for length in sorted(set(prompt_lengths), reverse=True):
        policy.check_prompt(int(length))
