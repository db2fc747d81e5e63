"""One layer's part of a step: evict, attend, update the policy's statistics, and cut a prompt.

Each stage is a program of a `FlatModule`, and is compiled once for all equal layers.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kvlab.attention import Context, SlotCache
from kvlab.model.block import Block
from kvlab.model.cache import constrained
from kvlab.model.packing import TokenInts
from kvlab.model.split import FlatModule
from kvlab.parallel.sharding import entering_layer, follows_mesh
from kvlab.retention import Policy, eviction, statistics

Hidden = Float[Array, "batch time width"]


class Mode(NamedTuple):
    """What a layer's programs are compiled for."""

    policy: Policy | None  # None if it does not evict in this layer
    is_prompt: bool
    checks_rows: bool  # whether the layer tests if any row must evict, or its caller does


NO_EVICTION = Mode(None, False, False)


class StepPlan(NamedTuple):
    """What every layer is told about a step. Without a policy, only the first two are set."""

    context: Context
    tokens: TokenInts
    rows: Any = None  # the `RowState` at the moment of the eviction
    budgets: Any = None  # [batch, layer or 1, group or 1]
    evicting: Any = None  # [batch]: whether any of the row's heads has reached its budget
    index: Any = None  # of the layer, as data


class LayerState(NamedTuple):
    """What a layer's programs update in place. Without a policy, only the cache is set."""

    cache: Any
    observed: Any = None
    lost_answer: Any = None  # [batch], like the next: over all layers so far
    had_nan_scores: Any = None


def prompt_slots(policy: Policy, capacity: int, max_filled: int | None, time: int) -> int:
    """Returns the slots that each head of a layer has while it reads a prompt under a policy."""
    held = capacity if max_filled is None else min(capacity, max_filled)
    return max(held + time, policy.sinks * policy.moves_sinks)


def _program(function: Callable[..., Any]) -> Any:
    return jax.jit(follows_mesh(function), static_argnums=1, donate_argnums=2)


def through_layer(
    run: Callable[..., Any],
    run_block: Callable[..., Any],
    mode: Mode,
    state: LayerState,
    plan: StepPlan,
    x: Hidden,
) -> tuple[Hidden, LayerState, SlotCache | None]:
    """Passes `x` through a layer, by calls of `run(program, mode, ...)` and `run_block`.

    Under a policy, a prompt is read into a larger copy of the layer's cache, which is then cut. If
    the policy must first see the last layer, that copy is returned for `finish`.
    """
    if mode.policy is None:
        x, cache, _ = run_block(x, replace(plan.context, taps=frozenset()), state.cache)
        return x, LayerState(cache), None
    if mode.checks_rows and not mode.is_prompt:
        state = run(evict, mode, state, plan)
    context = plan.context
    if "summary" in state.observed:
        weights = run(_summary_weights, mode, plan)
        context = replace(context, summary=(state.observed["summary"], weights))
    if not mode.is_prompt:
        x, cache, taps = run_block(x, context, state.cache)
        return x, run(_record, mode, state._replace(cache=cache), plan, taps), None
    x, opened, taps = run_block(x, context, run(_opened, mode, state.cache, plan))
    read = run(_record, mode, state._replace(cache=opened), plan, taps)
    state = read._replace(cache=state.cache)
    if mode.policy.cuts_after_last_layer:
        return x, state, read.cache
    return x, run(finish, mode, state, plan, read.cache, None), None


@_program
def whole_layer(part: FlatModule, mode: Mode, state: LayerState, plan: StepPlan, x: Hidden) -> Any:
    """Runs `through_layer` as one program."""
    block, x = entering_layer(part.module, x)
    run, run_block = functools.partial(_inlined, part), functools.partial(Block.in_pieces, block)
    x, state, opened = through_layer(run, run_block, mode, state, plan, x)
    return x, *constrained((state, opened))


@_program
def token_by_token(
    part: FlatModule, mode: Mode, state: LayerState, plan: StepPlan, x: Hidden
) -> tuple[Hidden, LayerState, Array]:
    """Gives each of several known tokens a decode step. Also returns the most slots ever filled.

    Only attention goes in order. The feed-forward layer then takes all tokens at once.
    """
    block, x = entering_layer(part.module, x)
    run = functools.partial(_inlined, part)

    def attend(inputs: Hidden, context: Context, cache: Any) -> Any:
        mixed, cache, taps = block.attention.tapped(inputs, context, cache)
        return mixed, cache, taps | {"inputs": inputs}

    def one(state: LayerState, token: Any) -> tuple[LayerState, Any]:
        inputs, tokens, positions, ids = jax.tree.map(lambda y: y[:, None], token)
        own = plan._replace(tokens=tokens, context=Context(positions, ids, taps=plan.context.taps))
        if mode.policy is not None:
            is_full = (state.cache.head_lengths >= _budgets(state, plan)).any(axis=1)
            rows = plan.rows._replace(now=positions[:, 0])
            own = own._replace(rows=rows, evicting=is_full & (ids[:, 0] != 0))
        mixed, state, _ = through_layer(run, attend, mode, state, own, inputs)
        if not isinstance(state.cache, SlotCache):
            return constrained(state), (mixed[:, 0], 0)
        state = state._replace(cache=replace(state.cache, vacancy=None))
        return constrained(state), (mixed[:, 0], state.cache.lengths.max())

    ids = plan.context.segment_ids
    each = block.attention_norm(x), plan.tokens, plan.context.positions, ids
    state, (mixed, filled) = jax.lax.scan(one, state, [y.swapaxes(0, 1) for y in each])
    x = block.feed_in_pieces(block.after_attention(x, mixed.swapaxes(0, 1), ids))
    return x, constrained(state), filled.max()


@_program
def plain_layers(
    parts: tuple[FlatModule, ...], _: None, caches: list[Any], plan: StepPlan, x: Hidden
) -> tuple[Hidden, list[Any]]:
    """Runs several layers as one program, where no policy evicts."""
    updated = []
    for part, cache in zip(parts, caches, strict=True):
        x, state, _ = whole_layer(part, NO_EVICTION, LayerState(cache), plan, x)
        updated.append(state.cache)
    return x, updated


@_program
@jax.named_scope("eviction")
def evict(part: FlatModule, mode: Mode, state: LayerState, plan: StepPlan) -> LayerState:
    """Frees slots in the rows that have reached their budget."""
    layer, policy = part.module.attention, mode.policy
    assert policy is not None
    budgets = _budgets(state, plan)

    def evicted(state: LayerState) -> LayerState:
        own, is_decoding = (state.cache, state.observed), not mode.is_prompt
        found = eviction.evict(layer, *own, policy, plan.rows, budgets, plan.evicting, is_decoding)
        flags = state.lost_answer | found.lost_answer, state.had_nan_scores | found.had_nan_scores
        return LayerState(found.cache, found.observed, *flags)

    if not mode.is_prompt and policy.evicts_in_place and state.cache.vacancy is None:
        state = state._replace(cache=state.cache.awaiting_token(layer.independent_groups))
    return once_if(plan.evicting.any(), evicted, state) if mode.checks_rows else evicted(state)


@_program
def finish(
    part: FlatModule,
    mode: Mode,
    state: LayerState,
    plan: StepPlan,
    opened: Any,
    rating: Array | None,
) -> LayerState:
    """Stores the new tokens' rating, if any. Cuts an `opened` cache, and moves it into place."""
    cache = state.cache if opened is None else opened
    if rating is not None:
        cache = cache.with_latest_stats({"rating": rating}, plan.context.lengths)
    if opened is None:
        return constrained(state._replace(cache=cache))
    cut = evict.__wrapped__(part, mode, state._replace(cache=cache), plan)
    held = state.cache.holding(cut.cache)
    failed = cut.had_nan_scores | held.has_overflowed  # under `jit`, where a cache cannot grow
    return constrained(cut._replace(cache=held, had_nan_scores=failed))


def _inlined(part: FlatModule, program: Any, *arguments: Any) -> Any:
    return program.__wrapped__(part, *arguments)


def _budgets(state: LayerState, plan: StepPlan) -> Array:
    groups = state.cache.head_lengths.shape[1]
    return plan.budgets[:, plan.index % plan.budgets.shape[1], :groups]


@functools.partial(jax.jit, static_argnums=1)
def _summary_weights(part: FlatModule, mode: Mode, plan: StepPlan) -> Any:
    assert mode.policy is not None
    return mode.policy.summary_weights(plan.rows.memory)


def once_if(condition: Any, function: Callable[[Any], Any], state: Any) -> Any:
    """Applies the function if the condition holds. Unlike `lax.cond`, it never copies the state."""
    return jax.lax.while_loop(
        lambda x: x[0], lambda x: (False, function(x[1])), (condition, state)
    )[1]


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _opened(part: FlatModule, mode: Mode, cache: SlotCache, plan: StepPlan) -> SlotCache:
    assert mode.policy is not None
    slots = prompt_slots(mode.policy, cache.capacity, plan.context.max_filled, plan.tokens.shape[1])
    return jax.tree.map(jnp.copy, cache.opened(slots))  # it may be donated apart from the cache


@_program
def _record(
    part: FlatModule, mode: Mode, state: LayerState, plan: StepPlan, taps: Any
) -> LayerState:
    assert mode.policy is not None
    new = statistics.NewTokens(plan.context, plan.tokens, taps)
    own = part.module.attention, state.cache, state.observed
    cache, observed = statistics.record(*own, mode.policy, plan.rows.memory, new)
    return state._replace(cache=cache, observed=observed)
