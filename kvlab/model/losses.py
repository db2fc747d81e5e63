"""Losses over the vocabulary that never hold all of a batch's logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kvlab.kernels_pallas.tiles import pad_to, round_up
from kvlab.model.decoder import Decoder
from kvlab.sharding import batch_shards, constrain, current_mesh, follows_mesh

_LOGITS_AT_ONCE = 1 << 24
_LEAST_ROWS = 256  # fewer would be bound by reading the vocabulary's matrix

Hidden = Float[Array, "batch time width"]
PerToken = Float[Array, "batch time"]


@follows_mesh
def token_losses(model: Decoder, hidden: Hidden, targets: Int[Array, "batch time"]) -> PerToken:
    """Each target's negative log-likelihood, in nats."""
    return _in_blocks(lambda x, y: _surprise(_logits(model, x), y), model, hidden, targets)


class Verdicts(NamedTuple):
    """On each target."""

    log_probability: Any
    is_greedy: Any


def verdicts_of(logits: Array, targets: Array) -> Verdicts:
    return Verdicts(-_surprise(logits, targets), logits.argmax(axis=-1) == targets)


@follows_mesh
def token_verdicts(model: Decoder, hidden: Hidden, targets: Int[Array, "batch time"]) -> Verdicts:
    return _in_blocks(lambda x, y: verdicts_of(_logits(model, x), y), model, hidden, targets)


@follows_mesh
def sampled_losses(model: Decoder, hidden: Hidden, key: Array) -> PerToken:
    """As `token_losses`, for targets that the model samples."""

    def losses(hidden: Array, quantiles: Array) -> Array:
        logits = _logits(model, hidden)
        below = jnp.cumsum(jax.nn.softmax(jax.lax.stop_gradient(logits)), axis=-1)
        return _surprise(logits, jnp.sum(below < quantiles[..., None] * below[..., -1:], axis=-1))

    return _in_blocks(losses, model, hidden, jax.random.uniform(key, hidden.shape[:2]))


@follows_mesh
def divergences(model: Decoder, hidden: Hidden, original: Hidden) -> PerToken:
    """KL(original || this), in nats, of two states that share the model's output head."""

    def kl(hidden: Array, original: Array) -> Array:
        ours, theirs = (jax.nn.log_softmax(_logits(model, x)) for x in (hidden, original))
        return jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=-1)

    return _in_blocks(kl, model, hidden, jax.lax.stop_gradient(original))


def _logits(model: Decoder, hidden: Array) -> Array:
    return constrain(model.logits(hidden), "batch . vocab")


def _surprise(logits: Array, targets: Array) -> Array:
    chosen = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=chosen)


def _in_blocks(function: Callable[..., Any], model: Decoder, *inputs: Array) -> Any:
    """Blocks run along time, so that each device keeps its own rows."""
    batch, time = inputs[0].shape[:2]
    rows = max(_LOGITS_AT_ONCE // model.config.vocab_size // _LEAST_ROWS, 1) * _LEAST_ROWS
    size = max(rows // max(batch // batch_shards(current_mesh()), 1), 1)
    if time <= size:
        return function(*inputs)

    def blocks(x: Array) -> Array:
        x = pad_to(x, 1, round_up(time, size))
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    out = jax.lax.map(jax.checkpoint(lambda x: function(*x)), tuple(map(blocks, inputs)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, -1)[:, :time], out)
