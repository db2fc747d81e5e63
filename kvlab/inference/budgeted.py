"""Prefill and decode steps that keep the KV cache within an eviction policy's budget."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention import Context, SoftmaxAttention
from kvlab.errors import KvlabError
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder, Pass
from kvlab.model.packing import Rows, default_positions, reorder
from kvlab.parallel.sharding import follows_mesh
from kvlab.retention import Policy
from kvlab.retention.eviction import EvictingRows, SlotStats

Forward = Callable[..., Pass]  # `Decoder.hidden_states`, or what stands in for it


class BudgetedCache(NamedTuple):
    """Decoding state: the KV cache, and the per-token statistics that the eviction policy uses.

    Without a policy, only `cache` is in use.
    """

    cache: Cache
    stats: dict[int, SlotStats]  # by layer
    memory: Any
    prompt_length: Int[Array, " batch"]
    peak: Int[Array, ""]  # the most slots that a decode step has attended to
    lost_answer: Bool[Array, " batch"]


def softmax_layers(model: Decoder) -> dict[int, SoftmaxAttention]:
    layers = {index: block.attention for index, block in enumerate(model.blocks)}
    return {index: x for index, x in layers.items() if isinstance(x, SoftmaxAttention)}


def require_softmax(model: Decoder) -> None:
    if not softmax_layers(model):
        raise KvlabError(
            "This model has no softmax layer, so its state never grows and there is nothing to "
            "evict. Use it without a policy."
        )


def check_policy(model: Decoder, policy: Policy | None, prompt_lengths: Any) -> None:
    if policy is None:
        return
    if not isinstance(policy, Policy):
        raise KvlabError(f"Expected a policy such as kvlab.H2O(budget=256), not {policy!r}.")
    require_softmax(model)
    for length in sorted(set(prompt_lengths), reverse=True):
        policy.check_prompt(int(length))


@functools.partial(jax.jit, static_argnums=(3, 4), keep_unused=True)
@follows_mesh
def begin(
    model: Decoder, memory: Any, prompt_length: Array, policy: Policy | None, capacity: int
) -> BudgetedCache:
    """Allocates empty decoding state. `memory` is the policy's own state, from `policy.begin`."""
    batch, layers = len(prompt_length), softmax_layers(model).items()
    empty = {i: SlotStats.empty(x, policy, batch, capacity) for i, x in layers} if policy else {}
    cache = model.init_cache(batch, capacity)
    return BudgetedCache(
        cache, empty, memory, prompt_length, jnp.zeros((), int), jnp.zeros(batch, bool)
    )


@follows_mesh
def read_with(
    forward: Forward,
    model: Decoder,
    kept: BudgetedCache,
    tokens: Rows,
    real: Array,
    policy: Policy | None,
    first: bool,
) -> tuple[Float[Array, "batch vocab"], BudgetedCache]:
    """Prefills one right-padded chunk of the prompts, then evicts down to the budget."""
    logits, kept = _feed(forward, model, kept, tokens, real, policy, True, first)
    if policy is not None:
        kept = _evict_if_full(model, kept, jnp.ones(len(tokens), bool), policy, False)
    return logits, kept


@functools.partial(jax.jit, static_argnums=(4, 5), donate_argnums=1)
def read(
    model: Decoder, kept: BudgetedCache, *rest: Any
) -> tuple[Float[Array, "batch vocab"], BudgetedCache]:
    return read_with(Decoder.hidden_states, model, kept, *rest)


@functools.partial(jax.jit, static_argnums=1)
@follows_mesh
def shrink(kept: BudgetedCache, capacity: int) -> BudgetedCache:
    """Cuts the KV cache to `capacity` slots, freeing the extra slots that prefill needed."""
    layers = [x.first(capacity) if i in kept.stats else x for i, x in enumerate(kept.cache.layers)]
    cut = {i: replace(x, per_slot=x.per_slot.first(capacity)) for i, x in kept.stats.items()}
    return kept._replace(cache=replace(kept.cache, layers=tuple(layers)), stats=cut)


@follows_mesh
def step(
    model: Decoder,
    kept: BudgetedCache,
    token: Array,
    running: Array,
    policy: Policy | None,
    forward: Forward = Decoder.hidden_states,
) -> tuple[Float[Array, "batch vocab"], BudgetedCache]:
    """Runs one decode step, after evicting from the running rows that are at their budget."""
    if policy is not None:
        only_one = policy.at_once == 1 and "queries" not in policy.needs
        kept = _evict_if_full(model, kept, running, policy, only_one)
    logits, kept = _feed(
        forward, model, kept, token[:, None], running[:, None], policy, False, False
    )
    return logits, kept._replace(peak=jnp.maximum(kept.peak, filled(model, kept)))


def filled(model: Decoder, kept: BudgetedCache) -> Array:
    """Returns the largest number of KV cache slots in use in any row."""
    layer = min(softmax_layers(model), default=None)
    return jnp.zeros((), int) if layer is None else kept.cache.layers[layer].lengths.max()


def _feed(
    forward: Forward,
    model: Decoder,
    kept: BudgetedCache,
    tokens: Rows,
    real: Array,
    policy: Policy | None,
    in_prompt: bool,
    cache_is_empty: bool,
) -> tuple[Array, BudgetedCache]:
    """Runs the model, updates the eviction statistics, and returns each row's last logits."""
    ids, taps = real.astype(jnp.int32), set[str]()
    if policy is not None:
        taps = {"mass", "queries"} & policy.needs | ({"inputs"} if policy.moves_sinks else set())
    context = Context(default_positions(ids, kept.cache.next_position), ids)
    hidden, cache, found = forward(
        model, tokens, ids, cache=kept.cache, cache_is_empty=cache_is_empty, taps=taps
    )
    assert cache is not None
    if policy is not None:
        noted = _note(kept.stats, kept.memory, context, tokens, hidden, found, policy, in_prompt)
        kept = kept._replace(stats=noted[0], memory=noted[1])
    return _last_logits(model, hidden, context), kept._replace(cache=cache)


# The next three are jitted separately, because expert offloading calls them outside any jit.


@jax.jit
def _last_logits(model: Decoder, hidden: Array, context: Context) -> Array:
    if hidden.shape[1] > 1:
        hidden = reorder(hidden, context.lengths[:, None] - 1)
    return model.logits(hidden[:, 0])


@functools.partial(jax.jit, static_argnums=(6, 7), donate_argnums=0)
def _note(
    stats: dict[int, SlotStats],
    memory: Any,
    context: Context,
    tokens: Rows,
    hidden: Array,
    taps: dict[str, dict[int, Array]],
    policy: Policy,
    in_prompt: bool,
) -> tuple[dict[int, SlotStats], Any]:
    """Records the new tokens in each layer's eviction statistics and in the policy's state."""
    rating, memory = policy.rate(memory, hidden, tokens, in_prompt)
    updated = {
        index: layer_stats.record(
            context, tokens, rating, {name: taps[name][index] for name in taps}
        )
        for index, layer_stats in stats.items()
    }
    return updated, memory


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=1)
def _evict_if_full(
    model: Decoder, kept: BudgetedCache, running: Array, policy: Policy, only_one: bool
) -> BudgetedCache:
    def full(kept: BudgetedCache) -> Array:
        lengths = next(iter(kept.stats.values())).per_slot.lengths
        return running & (lengths >= policy.limits(kept.prompt_length)[0])

    @jax.named_scope("eviction")
    def evict(kept: BudgetedCache) -> BudgetedCache:
        rows = EvictingRows(kept.cache.next_position, kept.prompt_length, full(kept))
        layers, updated, lost = list(kept.cache.layers), {}, kept.lost_answer
        for index, layer_stats in kept.stats.items():
            updated[index], layers[index], lost_here = layer_stats.evict(
                softmax_layers(model)[index], layers[index], policy, rows, only_one
            )
            lost |= lost_here
        cache = replace(kept.cache, layers=tuple(layers))
        return kept._replace(cache=cache, stats=updated, lost_answer=lost)

    # It runs at most once. Unlike a conditional, a loop never copies the cache to skip its body.
    return jax.lax.while_loop(lambda kept: full(kept).any(), evict, kept)
