"""The chunkwise delta rule in XLA, in spans of chunks whose intermediates fit a CPU's cache."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.delta_rule import chunked, mild_pairs
from kvlab.kernels_pallas.delta_rule.xla import XlaDriver
from kvlab.kernels_pallas.padding import pad_to


def run(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, document: Array, scale: float
) -> tuple[Array, Array]:
    """Runs the chunkwise delta rule span by span, with the arguments of `reference.run`."""
    (batch, time), span = document.shape, xla_blocks().delta_span
    if span is None or time <= 2 * span:
        return chunked.run(XlaDriver(), q, k, v, g, beta, state, document, scale)
    count, heads = -(-time // span), q.shape[2]

    def spans(x: Array, **mode: str) -> Array:
        x = pad_to(x, 1, count * span, **mode)
        # Flat, or XLA would copy the whole of it into the layout that a span wants.
        return x.reshape(batch, count, -1).swapaxes(0, 1).reshape(count, -1)

    def run_span(mild: bool, state: Array, tokens: tuple) -> tuple[Array, Array]:
        q, k, v, g, beta = (x.reshape(batch, span, heads, -1) for x in tokens[0])
        out, state = chunked.run(
            XlaDriver(), q, k, v, g, beta[..., 0], state, tokens[1], scale, mild
        )
        return state, out.ravel()

    def advance(state: Array, tokens: tuple) -> tuple[Array, Array]:
        # Rematerialising a span is faster than saving its intermediates.
        factored, general = (jax.checkpoint(functools.partial(run_span, x)) for x in (True, False))
        if g.shape[-1] == 1 or k.dtype != jnp.float32:  # in bf16, its gradients would not cancel
            return general(state, tokens)
        by_chunk = tokens[0][3].reshape(batch, -1, xla_blocks().delta_chunk, *g.shape[2:])
        is_mild = jnp.abs(by_chunk).sum(axis=2).max() <= mild_pairs.LARGEST_LOG_DECAY
        return lax.cond(is_mild, factored, general, state, tokens)

    document = spans(document, mode="edge").reshape(count, batch, span)
    document -= jnp.pad(document[:-1, :, -1:], ((1, 0), (0, 0), (0, 0)))
    state, out = lax.scan(advance, state, (tuple(map(spans, (q, k, v, g, beta))), document))
    return out.reshape(count, batch, -1).swapaxes(0, 1).reshape(batch, -1, *v.shape[2:])[
        :, :time
    ], state
