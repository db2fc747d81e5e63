"""The compiled decode loop. It takes the cache through up to `MAX_STEPS` steps in one call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from kvlab.attention import SlotCache
from kvlab.inference.sampling import Sampler, sample
from kvlab.inference.step import Forward, step
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder
from kvlab.model.losses import scores_of
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.sharding import constrain, follows_mesh

MAX_STEPS = 64


class Sequences(NamedTuple):
    """The sampling state of each row."""

    token: Int[Array, " batch"]  # the latest, which the cache does not hold yet
    log_probability: Float[Array, " batch"]  # of that token; not finite if the logits were not
    generated: Int[Array, " batch"]  # new tokens so far
    peak_slots: Int[Array, " batch"]  # the most that a layer has held since the prefill
    key: Key[Array, " batch"]
    seen: Bool[Array, "batch vocab"] | None  # for the repetition penalty


class Decoded(NamedTuple):
    """What one call of the loop has produced."""

    tokens: Int[Array, "batch step"]
    log_probabilities: Float[Array, "batch step"]
    counts: Int[Array, " batch"]
    running: Bool[Array, " batch"]
    steps: Int[Array, ""]


State = tuple[Cache, Sequences, Decoded]


@jax.jit
@follows_mesh
def first_tokens(
    logits: Array, cache: Cache, seeds: Array, streams: Array, seen: Array | None, sampler: Sampler
) -> Sequences:
    """Starts each row from its prompt's logits."""
    zeros = jnp.zeros(len(logits), jnp.int32)
    keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(seeds), streams)
    sequences = Sequences(zeros, zeros.astype(jnp.float32), zeros, zeros, keys, seen)
    return _replicated(_sampled(sequences, logits, cache, sampler, zeros == 0))


@functools.partial(jax.jit, donate_argnums=0)
@follows_mesh
def put_sequence(sequences: Sequences, row: Array, other: Sequences) -> Sequences:
    return _replicated(jax.tree.map(lambda x, y: x.at[row].set(y[0]), sequences, other))


@jax.jit
@follows_mesh
def take_sequences(sequences: Sequences, rows: Array) -> Sequences:
    return _replicated(jax.tree.map(lambda x: x[rows], sequences))


@functools.partial(jax.jit, donate_argnums=(1, 2))
@follows_mesh
def decode(
    model: Decoder,
    cache: Cache,
    sequences: Sequences,
    sampler: Sampler,
    remaining: Int[Array, " batch"],
    steps: int,
    until_any_ends: bool,
) -> State:
    """Decodes for `steps` steps, or until every row has ended. No argument's value is compiled in.

    Args:
        remaining: The most tokens that each row may add. A row with 0 is left as it is.
        until_any_ends: Returns as soon as one row ends, so that a waiting prompt can take it.
    """
    goes_on = functools.partial(_goes_on, remaining, steps, until_any_ends)
    advance = functools.partial(_advance, model, sampler, remaining, Decoder.hidden_states)
    start = (cache, sequences, _nothing_decoded(remaining))
    cache, sequences, decoded = jax.lax.while_loop(goes_on, advance, start)
    return cache.constrained(), _replicated(sequences), _replicated(decoded)


def decode_offloaded(
    experts: ExpertCache,
    model: Decoder,
    cache: Cache,
    sequences: Sequences,
    sampler: Sampler,
    remaining: Int[Array, " batch"],
    steps: int,
    until_any_ends: bool,
) -> State:
    """Runs `decode` from the host, which must read each router's choice. 0 steps only compile."""
    state = (cache, sequences, _nothing_decoded(remaining))
    if steps == 0:
        idle = (cache, sequences, _nothing_decoded(0 * remaining))
        state = (*_advance(model, sampler, remaining, experts, idle)[:2], state[2])
        experts.slots.compile_runs()
    while _goes_on(remaining, steps, until_any_ends, state):
        state = _advance(model, sampler, remaining, experts, state)
    return state


def _nothing_decoded(remaining: Array) -> Decoded:
    tokens = jnp.zeros((len(remaining), MAX_STEPS), jnp.int32)
    running = jnp.asarray(remaining) > 0
    return Decoded(tokens, tokens.astype(jnp.float32), tokens[:, 0], running, jnp.int32(0))


def _goes_on(remaining: Array, steps: int, until_any_ends: bool, state: State) -> Array:
    decoded = state[2]
    one_ended = jnp.any((remaining > 0) & ~decoded.running)
    return (decoded.steps < steps) & decoded.running.any() & ~(one_ended & until_any_ends)


def _advance(
    model: Decoder, sampler: Sampler, remaining: Array, forward: Forward, state: State
) -> State:
    cache, sequences, decoded = state
    tokens, real = sequences.token[:, None], decoded.running[:, None].astype(jnp.int32)
    logits, cache = step(model, cache, tokens, real, forward=forward)
    sequences, decoded = _after_step(logits, cache, sequences, decoded, sampler, remaining)
    return cache, sequences, decoded


@jax.jit
def _after_step(
    logits: Array,
    cache: Cache,
    sequences: Sequences,
    decoded: Decoded,
    sampler: Sampler,
    remaining: Array,
) -> tuple[Sequences, Decoded]:
    sequences = _sampled(sequences, logits, cache, sampler, decoded.running)
    counts = decoded.counts + decoded.running
    ends = jnp.any(sequences.token[:, None] == sampler.stop_tokens, axis=1) | (counts >= remaining)
    return sequences, Decoded(
        decoded.tokens.at[:, decoded.steps].set(sequences.token),
        decoded.log_probabilities.at[:, decoded.steps].set(sequences.log_probability),
        counts,
        decoded.running & ~ends & jnp.isfinite(sequences.log_probability),
        decoded.steps + 1,
    )


def _sampled(
    sequences: Sequences, logits: Array, cache: Cache, sampler: Sampler, running: Array
) -> Sequences:
    # A row's random numbers depend on nothing but its key and its own count.
    keys = jax.vmap(jax.random.fold_in)(sequences.key, sequences.generated)
    drawn = sample(logits, keys, sequences.seen, sampler, sequences.generated)
    token = jnp.where(running, drawn, sequences.token)
    log_probability = scores_of(logits, token).log_probability
    lengths = (x.head_lengths.max(axis=1) for x in cache.layers if isinstance(x, SlotCache))
    seen = sequences.seen
    return Sequences(
        token,
        jnp.where(running, log_probability, sequences.log_probability),
        sequences.generated + running,
        functools.reduce(jnp.maximum, lengths, sequences.peak_slots),
        sequences.key,
        None if seen is None else seen.at[jnp.arange(len(token)), token].set(True),
    )


def _replicated(tree: Any) -> Any:
    """Gives every process of a mesh the whole of each array, so that each can read it."""
    return jax.tree.map(lambda x: constrain(x, ""), tree)
