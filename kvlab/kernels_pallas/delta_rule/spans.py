"""The XLA path, a span of tokens at a time, so that a CPU's cache holds all that is in between."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.delta_rule import chunked
from kvlab.kernels_pallas.delta_rule.xla import XlaDriver
from kvlab.kernels_pallas.tiles import pad_to, round_up


def run(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, document: Array, scale: float
) -> tuple[Array, Array]:
    """Takes the arguments of `reference.recurrence`."""
    (batch, time), span = document.shape, xla_blocks().delta_span
    if span is None or time <= 8 * span:
        return chunked.run(XlaDriver(), q, k, v, g, beta, state, document, scale)

    def spans(x: Array, **mode: str) -> Array:
        x = pad_to(x, 1, round_up(time, span), **mode)
        return x.reshape(batch, -1, span, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint  # recomputing is quicker than writing it all to memory
    def advance(state: Array, tokens: tuple) -> tuple[Array, Array]:
        (q, k, v, g, beta), document = tokens
        return chunked.run(XlaDriver(), q, k, v, g, beta, state, document, scale)[::-1]

    document = spans(document, mode="edge")
    document -= jnp.pad(document[:-1, :, -1:], ((1, 0), (0, 0), (0, 0)))
    state, out = lax.scan(advance, state, (tuple(map(spans, (q, k, v, g, beta))), document))
    return out.swapaxes(0, 1).reshape(batch, -1, *v.shape[2:])[:, :time], state
