"""The compiled decode loop."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from kvlab.configs.sampling import SamplingConfig
from kvlab.inference import budgeted
from kvlab.inference.budgeted import BudgetedCache, Forward
from kvlab.inference.sampling import sample
from kvlab.model.decoder import Decoder
from kvlab.parallel.sharding import constrain, follows_mesh
from kvlab.retention import Policy


class Decoding(NamedTuple):
    """A batch's state between decode steps. Each row's newest token is not in the KV cache yet."""

    kept: BudgetedCache
    tokens: Int[Array, "batch new"]
    counts: Int[Array, " batch"]
    running: Bool[Array, " batch"]
    finite: Bool[Array, ""]  # whether all logits so far were finite
    keys: Key[Array, " batch"]
    seen: Bool[Array, "batch vocab"] | None


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
@follows_mesh
def choose_next(
    state: Decoding, logits: Float[Array, "batch vocab"], config: SamplingConfig
) -> Decoding:
    """Samples a token for each running row."""
    rows = jnp.arange(len(logits))
    # A row's randomness depends on nothing but its key and its own count.
    keys = jax.vmap(jax.random.fold_in)(state.keys, state.counts)
    token = sample(logits, keys, state.seen, config)
    stops = jnp.isin(token, jnp.array(config.stop_tokens, jnp.int32))
    state = state._replace(
        tokens=state.tokens.at[rows, state.counts].set(token, mode="drop"),
        counts=state.counts + state.running,
        running=state.running & ~stops,
        finite=state.finite & jnp.all(jnp.isfinite(logits), where=state.running[:, None]),
        seen=None if state.seen is None else state.seen.at[rows, token].set(True),
    )
    return _readable(state)


@functools.partial(jax.jit, donate_argnums=0)
@follows_mesh
def halt(state: Decoding, stopped: Bool[Array, " batch"]) -> Decoding:
    return _readable(state._replace(running=state.running & ~stopped))


def _readable(state: Decoding) -> Decoding:
    """Replicates all state but the KV cache and its statistics, so every process can read it."""
    small = state._replace(kept=state.kept._replace(cache=None, stats={}))  # type: ignore[arg-type]
    small = jax.tree.map(lambda x: constrain(x, ""), small)
    large = {"cache": state.kept.cache.constrained(), "stats": state.kept.stats}
    return small._replace(kept=small.kept._replace(**large))


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=1)
@follows_mesh
def decode_until(
    model: Decoder, state: Decoding, count: int, config: SamplingConfig, policy: Policy | None
) -> Decoding:
    """Decodes until each row has `count` new tokens or stops. A new count does not recompile."""
    step = functools.partial(advance, model, config=config, policy=policy)
    return _readable(jax.lax.while_loop(functools.partial(unfinished, count=count), step, state))


def unfinished(state: Decoding, count: int) -> Array:
    return state.finite & jnp.any(state.running & (state.counts < count))


def advance(
    model: Decoder,
    state: Decoding,
    config: SamplingConfig,
    policy: Policy | None,
    forward: Forward = Decoder.hidden_states,
) -> Decoding:
    newest = jnp.take_along_axis(state.tokens, state.counts[:, None] - 1, axis=1)
    logits, kept = budgeted.step(model, state.kept, newest[:, 0], state.running, policy, forward)
    return choose_next(state._replace(kept=kept), logits, config)
