"""The one step behind prefill, decoding, scoring and expert offloading."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from kvlab.attention import Context
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder, Pass
from kvlab.model.packing import TokenInts, default_positions, padding_last, reorder
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention import eviction, statistics
from kvlab.retention.layers import evicting_layers

Forward = Callable[..., Pass]  # `Decoder.hidden_states`, or an `ExpertCache` in its place
Step = tuple[Float[Array, "batch vocab"], Cache]


@follows_mesh
def step(
    model: Decoder,
    cache: Cache,
    tokens: TokenInts,
    segment_ids: TokenInts | None = None,
    is_prompt: bool = False,
    max_filled: int | None = None,
    forward: Forward = Decoder.hidden_states,
) -> Step:
    """Adds tokens to the cache, and returns the logits after each row's last one.

    Under a policy, a prompt is read whole and then cut to the budget, and a decode step first
    frees a slot for its token. A row with only padding is left as it is. A row that outgrows the
    cache, or whose policy gave NaN scores, gets NaN logits.

    Args:
        max_filled: A bound on the filled slots, past which a prompt does not read the cache.
    """
    ids = jnp.ones(tokens.shape, jnp.int32) if segment_ids is None else segment_ids
    policy, taps = cache.policy, set[str]()
    if policy is not None:
        tokens, ids = _right_padded(tokens, ids)
        taps = statistics.taps_for(policy)
        if not is_prompt:
            cache = _evict_if_full(model, cache, ids, True)
    hidden, updated, found = forward(
        model,
        tokens,
        ids,
        cache=cache,
        cache_is_empty=max_filled == 0,
        max_filled=max_filled,
        taps=taps,
    )
    assert updated is not None
    if policy is not None:
        updated = _record(model, updated, tokens, ids, hidden, found, is_prompt)
        if is_prompt:
            updated = _evict_if_full(model, updated, ids, False)
    failed = updated.policy_state.had_nan_scores if updated.policy_state else None
    return _last_logits(model, hidden, ids, failed), updated


compiled_step = jax.jit(step, static_argnums=(4, 5), donate_argnums=1)


# Expert offloading runs `step` on the host, so each of its parts is compiled by itself.


@jax.jit
def _right_padded(tokens: TokenInts, segment_ids: TokenInts) -> tuple[TokenInts, TokenInts]:
    real = (segment_ids != 0).astype(jnp.int32)
    if tokens.shape[1] == 1:
        return tokens, real
    order, _ = padding_last(real)
    return reorder(tokens, order), reorder(real, order)


@jax.jit
def _last_logits(
    model: Decoder, hidden: Array, segment_ids: TokenInts, failed: Array | None
) -> Array:
    if hidden.shape[1] > 1:
        last = jnp.max(jnp.where(segment_ids != 0, jnp.arange(hidden.shape[1]), 0), axis=1)
        hidden = reorder(hidden, last[:, None])
    hidden = hidden[:, 0]
    return model.logits(hidden if failed is None else jnp.where(failed[:, None], jnp.nan, hidden))


@functools.partial(jax.jit, static_argnums=6, donate_argnums=1)
def _record(
    model: Decoder,
    cache: Cache,
    tokens: TokenInts,
    real: TokenInts,
    hidden: Array,
    taps: dict[str, dict[int, Array]],
    is_prompt: bool,
) -> Cache:
    """Updates the policy's statistics for the tokens that the layers have just cached."""
    policy, state, fed = cache.policy, cache.policy_state, real.any(axis=1)
    assert policy is not None
    assert state is not None
    context = Context(default_positions(real, cache.next_position - real.sum(axis=1)), real)
    rating, memory = policy.rate(state.memory.value, hidden, tokens, is_prompt)
    layers, observed, read = list(cache.layers), {}, statistics.Read(context, tokens, rating, taps)
    for index, layer in evicting_layers(model).items():
        layers[index], observed[index] = statistics.record(
            layer, layers[index], state.observed[index], policy, state.memory.value, read
        )
    state = replace(state, observed=observed, memory=state.memory.updated(memory, fed))
    if is_prompt:  # a caller that reads it in pieces may have set the whole length already
        length = jnp.maximum(state.prompt_length, jnp.where(fed, cache.next_position, 0))
        state = replace(state, prompt_length=length, lost_answer=state.lost_answer & ~fed)
    return replace(cache, layers=tuple(layers), policy_state=state)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=1)
def _evict_if_full(model: Decoder, cache: Cache, real: TokenInts, is_decoding: bool) -> Cache:
    policy, attention = cache.policy, evicting_layers(model)
    assert policy is not None
    assert cache.policy_state is not None
    prompt_length = cache.policy_state.prompt_length
    table = cache.spec.budgets(prompt_length, cache.policy_state.budget)
    budgets = {
        index: table[:, index % table.shape[1], : len(cache.layers[index].head_capacities)]
        for index in attention
    }

    def full(cache: Cache) -> Bool[Array, " batch"]:
        """Returns the rows in which any head has reached its budget."""
        layers = attention if cache.spec.shares else [min(attention)]  # else all fill alike
        each = [cache.layers[index].head_lengths >= budgets[index] for index in layers]
        return real.any(axis=1) & jnp.concatenate(each, axis=1).any(axis=1)

    @jax.named_scope("eviction")
    def evict(cache: Cache) -> Cache:
        layers, state, evicting = list(cache.layers), cache.policy_state, full(cache)
        assert state is not None
        rows = eviction.Rows(cache.next_position, prompt_length, state.memory.value, state.budget)
        for index, layer in attention.items():
            own = layers[index], state.observed[index]
            layers[index], lost, had_nan = eviction.evict(
                layer, *own, policy, rows, budgets[index], evicting, is_decoding
            )
            state = replace(
                state,
                lost_answer=state.lost_answer | lost,
                had_nan_scores=state.had_nan_scores | had_nan,
            )
        return replace(cache, layers=tuple(layers), policy_state=state)

    # The loop runs at most once: unlike a conditional, it never copies the cache to skip its body.
    return jax.lax.while_loop(lambda x: full(x).any(), evict, cache)
