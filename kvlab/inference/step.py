"""The one step behind prefill, decoding, scoring and expert offloading.

Called from the host, it runs one compiled program for each layer, and equal layers share theirs.
Under `jit` the same programs become one, in which equal layers are still traced only once.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.attention import Context, SlotCache
from kvlab.attention.cache.headwise import PooledCache
from kvlab.inference import layer_step
from kvlab.inference.layer_step import Hidden, LayerState, Mode, StepPlan
from kvlab.kernels_pallas.padding import renumber
from kvlab.kernels_pallas.target import target_platform
from kvlab.model.cache import Cache, constrained
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.decoder import Decoder
from kvlab.model.packing import TokenInts, default_positions, padding_last, position_after, reorder
from kvlab.model.rereading import reread
from kvlab.model.split import FlatModule, SplitModel, run_together, split
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention import Policy, statistics
from kvlab.retention.eviction import RowState
from kvlab.retention.state import RatingMemory

Step = tuple[Float[Array, "batch vocab"], Cache]
SharedLayers = Sequence[SlotCache | None]  # by layer, a cache of one row that precedes every row
_LAYERS_TO_A_CALL = 5  # without a policy, a call for each would take a fifth of a small step
_MAX_REPEATS_IN_ONE_PROGRAM = 3  # on a CPU, where more would compile for longer than they save


def decodes_from_host(model: SplitModel, experts: ExpertCache | None = None) -> bool:
    """Whether to call each layer from the host, and not to compile whole decode steps.

    That costs a CPU little. An accelerator would wait for the host between layers.
    """
    is_deep = model.repeated_layers > _MAX_REPEATS_IN_ONE_PROGRAM
    return experts is not None or (is_deep and target_platform() == "cpu")


def step(
    model: Decoder | SplitModel,
    cache: Cache,
    tokens: TokenInts,
    segment_ids: TokenInts | None = None,
    is_prompt: bool = False,
    max_filled: int | None = None,
    experts: ExpertCache | None = None,
    shared: SharedLayers | None = None,
) -> Step:
    """Adds tokens to the cache, which it donates. Returns the logits after each row's last one.

    Under a policy, each layer reads a prompt whole and is then cut to its budget, and a decode step
    first frees a slot for its token. A row with only padding is left as it is. A row that outgrows
    the cache, or whose policy gave NaN scores, gets NaN logits.

    Args:
        max_filled: A bound on the filled slots, past which a prompt does not read the cache.
    """
    parts, logits = split(model), None
    ids = np.ones(tokens.shape, np.int32) if segment_ids is None else segment_ids
    passes: Any = [ids]
    if experts is not None:  # which may take the rows in two turns, as if the others were padding
        real = np.asarray(ids) != 0
        passes = experts.passes(parts.model, np.asarray(tokens), real, max_filled == 0)
    for ids in passes:
        layers = _StepThroughLayers(parts, cache, is_prompt)
        x = layers.begin(tokens, ids.astype(np.int32), max_filled)
        latest, cache = layers.end(layers.through(x, experts, shared))
        logits = latest if logits is None else jnp.where(ids.any(axis=1)[:, None], latest, logits)
    assert logits is not None
    return logits, cache


compiled_step = jax.jit(step, static_argnums=(4, 5), donate_argnums=1)


def steps_by_layer(spec: CacheSpec) -> bool:
    """Whether a layer's decode steps depend on no later layer's, so that `steps` can run."""
    if (policy := spec.eviction) is None:
        return True
    # A policy that frees several slots at a time does so in all layers once any head is full.
    return not policy.rates_hidden_states and (policy.evicts_in_place or spec.shares is None)


def steps(model: SplitModel, cache: Cache, tokens: Any, real: Any) -> tuple[Hidden, Cache, Array]:
    """Equals a decode step for each of some known tokens, but takes all through a layer at a time.

    That reads each layer's weights once. It returns the last layer's outputs, the cache, and the
    most slots that any head has held.
    """
    layers = _StepThroughLayers(model, cache, is_prompt=False)
    return layers.token_by_token(layers.begin(tokens, real.astype(np.int32), None))


def prompt_bytes(cache: Cache, max_filled: int | None, time: int) -> int:
    """Returns the most bytes that a prompt takes beside the cache, in layers not yet cut."""
    if not (cache.policy and cache.policy_state):
        return 0
    each = []
    for index in cache.policy_state.observed:
        layer, spec = cache.layers[index], cache.spec.layers[index]
        held = getattr(layer, "longest", layer.capacity)
        slots = layer_step.prompt_slots(cache.policy, held, max_filled, time)
        each.append(cache.batch * spec.groups * spec.slot_bytes * slots)
    return sum(each) if cache.policy.cuts_after_last_layer else max(each)


class _StepThroughLayers:
    """Takes a cache through one step, and hands its pools and flags on from layer to layer."""

    def __init__(self, model: SplitModel, cache: Cache, is_prompt: bool) -> None:
        self.model, self.cache, self.is_prompt = model, cache, is_prompt
        self.opened: dict[int, SlotCache | None] = {}
        self._load(cache)

    def begin(self, tokens: TokenInts, ids: TokenInts, max_filled: int | None) -> Hidden:
        """Embeds the tokens, and decides which rows evict."""
        state, spec = self.cache.policy_state, self.cache.spec
        counts = None
        if state is not None:
            lengths = [self.layers[index].lengths for index in self.observed]
            counts = lengths, state.prompt_length, state.budget, state.lost_answer
        static = spec, tuple(self.observed), self.is_prompt, max_filled
        x, self.plan, position, lost = begin(
            self.model.ends, static, self.cache.next_position, tokens, ids, counts
        )
        if state is not None:
            self.memory = state.memory.value
            state = replace(state, prompt_length=self.plan.rows.prompt_length, lost_answer=lost)
        self._load(replace(self.cache, next_position=position, policy_state=state))
        return x

    def through(
        self, x: Hidden, experts: ExpertCache | None, shared: SharedLayers | None
    ) -> Hidden:
        # In one program, a single test serves all layers: a GPU waits for the host at each test.
        evicts_first = bool(self.observed) and not self.is_prompt and isinstance(x, jax.core.Tracer)
        if evicts_first:
            self._evict_everywhere()
        is_plain = not (self.observed or self.is_prompt or experts or shared)
        done = 0
        if is_plain and not isinstance(x, jax.core.Tracer):
            x, done = self._several_at_a_time(x)
        for index, layer in enumerate(self.model.layers[done:], start=done):
            run: Any = functools.partial(layer.run, layer_step.whole_layer)
            if experts is not None:
                run_block = functools.partial(experts.run_block, self.model.model.blocks[index])
                run = functools.partial(layer_step.through_layer, layer.run, run_block)
            plan = self._plan_for(index, shared and shared[index])
            with jax.named_scope(f"layer_{index}"):
                mode = self._mode(index, checks_rows=not evicts_first)
                x, state, self.opened[index] = run(mode, self._state(index), plan, x)
            self._store(index, state)
        return x

    def token_by_token(self, x: Hidden) -> tuple[Hidden, Cache, Array]:
        peaks = []
        for index, layer in enumerate(self.model.layers):
            inputs = self._mode(index, checks_rows=True), self._state(index), self._plan_for(index)
            x, state, peak = layer.run(layer_step.token_by_token, *inputs, x)
            self._store(index, state)
            peaks.append(peak)
        x, peak = _unless_failed(x, self.flags[1], peaks)
        return x, self._saved(), peak

    def end(self, x: Hidden) -> Step:
        policy, state = self.cache.policy, self.cache.policy_state
        if policy and state and policy.rates_hidden_states:
            static = policy, self.is_prompt
            rating, per_row = _rate(self.model.ends, static, state.memory, self.plan, x)
            state = replace(state, memory=replace(state.memory, per_row=per_row))
            self.cache, self.memory = replace(self.cache, policy_state=state), state.memory.value
            for index in self.observed:
                self._run(index, layer_step.finish, True, self.opened.pop(index), rating)
        elif policy and state and policy.reread_piece and self.is_prompt:
            read = [
                self.opened.pop(i) if i in self.observed else y for i, y in enumerate(self.layers)
            ]
            read = reread(
                self.model, policy, self.memory, read, self.plan.tokens, self.plan.context
            )
            for index in self.observed:
                self._run(index, layer_step.finish, True, read[index], None)
        for index in self.observed:
            self.layers[index] = replace(self.layers[index], vacancy=None)
        return last_logits(self.model.ends, x, self.plan.context, self.flags[1]), self._saved()

    def _several_at_a_time(self, x: Hidden) -> tuple[Hidden, int]:
        """Runs the first layers in groups, as long as those are alike. Also returns how many."""
        kinds, done = [layer.anonymous.structure for layer in self.model.layers], 0
        while kinds[done : done + _LAYERS_TO_A_CALL] == kinds[:1] * _LAYERS_TO_A_CALL:
            some = slice(done, done := done + _LAYERS_TO_A_CALL)
            inputs = None, self.layers[some], self.plan, x
            x, self.layers[some] = run_together(
                self.model.layers[some], layer_step.plain_layers, *inputs
            )
        return x, done

    def _evict_everywhere(self) -> None:
        assert self.cache.policy is not None
        for index in self.observed if self.cache.policy.evicts_in_place else ():
            groups = self.model.model.blocks[index].attention.independent_groups
            self.layers[index] = self.layers[index].awaiting_token(groups)

        def evict(cache: Cache) -> Cache:
            self._load(cache)
            for index in self.observed:
                self._run(index, layer_step.evict, False)
            return self._saved()

        self._load(layer_step.once_if(self.plan.evicting.any(), evict, self._saved()))

    def _run(self, index: int, program: Callable[..., Any], checks_rows: bool, *rest: Any) -> None:
        arguments = self._mode(index, checks_rows), self._state(index), self._plan_for(index)
        self._store(index, self.model.layers[index].run(program, *arguments, *rest))

    def _mode(self, index: int, checks_rows: bool) -> Mode:
        policy = self.cache.policy if index in self.observed else None
        return Mode(policy, self.is_prompt and bool(policy), checks_rows and bool(policy))

    def _plan_for(self, index: int, prefix: Any = None) -> StepPlan:
        if not self.cache.policy or index not in self.observed:
            return StepPlan(replace(self.plan.context, shared_prefix=prefix), self.plan.tokens)
        memory = self.cache.policy.layer_memory(self.memory, index)
        rows = self.plan.rows._replace(memory=memory)
        return self.plan._replace(rows=rows, index=np.int32(index))

    def _state(self, index: int) -> LayerState:
        layer = self.layers[index]
        if index not in self.observed:
            return LayerState(layer)
        if isinstance(layer, PooledCache):
            layer = layer.sharing(self.pools[self.cache.spec.layers[index].pool]).for_any_layer()
        return LayerState(layer, self.observed[index], *self.flags)

    def _store(self, index: int, state: LayerState) -> None:
        layer = state.cache
        if isinstance(layer, PooledCache):
            layer = replace(layer, placement=self.layers[index].placement, traced_placement=None)
            self.pools[self.cache.spec.layers[index].pool] = layer
        self.layers[index] = layer
        if index in self.observed:
            self.observed[index], self.flags = state.observed, state[2:]

    def _load(self, cache: Cache) -> None:
        state = cache.policy_state
        self.cache, self.layers = cache, list(cache.layers)
        self.pools = {x.pool: y for x, y in zip(cache.spec.layers, cache.layers, strict=True)}
        self.observed = dict(state.observed) if state else {}
        self.flags = (state.lost_answer, state.had_nan_scores) if state else (None, None)

    def _saved(self) -> Cache:
        state: Any = self.cache.policy_state
        flags = dict(zip(("lost_answer", "had_nan_scores"), self.flags, strict=True))
        state = state and replace(state, observed=dict(self.observed), **flags)
        return replace(self.cache.with_layers(self.layers), policy_state=state)


@functools.partial(jax.jit, static_argnums=1, donate_argnums=2)
@follows_mesh
def begin(
    ends: FlatModule,
    static: tuple[CacheSpec, tuple[int, ...], bool, int | None],
    start: Array,
    tokens: TokenInts,
    ids: TokenInts,
    counts: Any,
) -> tuple[Hidden, StepPlan, Array, Array | None]:
    """Returns the embedded tokens, the plan, each row's next position and its `lost_answer`."""
    spec, evicting_layers, is_prompt, max_filled = static
    ids = (ids != 0).astype(jnp.int32) if spec.eviction else ids
    if tokens.shape[1] > 1:
        order, _ = padding_last(ids)
        tokens, ids = reorder(tokens, order), reorder(ids, order)
    ids, taps = renumber(ids), statistics.taps_for(spec.eviction) if spec.eviction else ()
    positions = default_positions(ids, start).astype(jnp.int32)
    context = Context(positions, ids, max_filled == 0, frozenset(taps), None, max_filled)
    x, end = ends.module.embed(tokens, context), position_after(context, start)
    if spec.eviction is None:
        return x, *constrained((StepPlan(context, tokens), end, None))
    lengths, prompt_length, row_budgets, lost_answer = counts
    added = context.lengths
    if is_prompt:  # a caller that reads it in pieces may have set the whole length already
        prompt_length = jnp.maximum(prompt_length, jnp.where(added, end, 0))
        lost_answer &= added == 0
    budgets = jnp.asarray(spec.budgets(prompt_length, row_budgets))
    cached = dict(zip(evicting_layers, lengths if spec.shares else lengths[:1], strict=False))
    evicting = (added > 0) & _reaches_a_budget(cached, is_prompt * added, budgets)
    rows = RowState(jnp.copy(end if is_prompt else start), prompt_length, None, row_budgets)
    plan = StepPlan(context, tokens, rows, budgets, evicting)
    return x, *constrained((plan, end, jnp.copy(lost_answer)))


def _reaches_a_budget(lengths: dict[int, Array], added: Array, budgets: Array) -> Array:
    """Returns the rows in which any head of these layers is full. Such a row evicts in all."""
    by_head = [x.reshape(len(x), -1) for x in lengths.values()]
    layers = np.repeat([*lengths], [x.shape[1] for x in by_head])
    groups = np.concatenate([np.arange(x.shape[1]) for x in by_head])
    limits = budgets[:, layers % budgets.shape[1], groups % budgets.shape[2]]
    return jnp.any(jnp.concatenate(by_head, axis=1) + added[:, None] >= limits, axis=1)


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def _rate(
    ends: FlatModule, static: tuple[Policy, bool], memory: RatingMemory, plan: StepPlan, x: Hidden
) -> tuple[Float[Array, "batch time"] | None, dict[int, Array]]:
    """Returns the policy's rating of the final hidden states, and its new state for each row."""
    (policy, is_prompt), real = static, plan.context.segment_ids != 0
    hidden = jnp.where(real[..., None], ends.module.final_norm(x), 0)
    rating, value = policy.rate(memory.value, hidden, plan.tokens, is_prompt)
    per_row = constrained(memory.updated(value, real.any(axis=1)).per_row)
    return rating if "rating" in policy.needs else None, per_row


@jax.jit
def _unless_failed(x: Hidden, failed: Array | None, peaks: list[Array]) -> tuple[Hidden, Array]:
    x = x if failed is None else jnp.where(failed[:, None, None], jnp.nan, x)
    return x, jnp.array(peaks).max()


@jax.jit
@follows_mesh
def last_logits(ends: FlatModule, x: Hidden, context: Context, failed: Array | None) -> Array:
    model, lengths = ends.module, context.lengths[:, None]
    x = reorder(x, jnp.maximum(lengths - 1, 0)) if x.shape[1] > 1 else x
    hidden = jnp.where(lengths, model.final_norm(x)[:, 0], 0)
    return model.logits(hidden if failed is None else jnp.where(failed[:, None], jnp.nan, hidden))
