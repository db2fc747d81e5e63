"""The gated delta rule in XLA, in its recurrent form and in its chunkwise form."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.blocks import xla_blocks
from kvlab.kernels_pallas.delta_rule import chunked
from kvlab.kernels_pallas.delta_rule.chunked import Driver
from kvlab.kernels_pallas.delta_rule.pair_scores import MAX_MILD_LOG_DECAY
from kvlab.kernels_pallas.delta_rule.tile import Operands
from kvlab.kernels_pallas.padding import pad_to


def reference(inputs: Operands, scale: float) -> tuple[Array, Array]:
    """Returns the outputs and the final state by the recurrence, one token at a time."""
    q, k, v, g, beta, state, document = inputs

    def step(state: Array, token: list[Array]) -> tuple[Array, Array]:
        q, k, v, g, beta, starts_document = token
        state = jnp.where(starts_document[:, None, None, None], 0.0, state)
        state = jnp.exp(g)[..., None] * state
        error = v - jnp.sum(k[..., None] * state, axis=-2)
        state = state + (beta[..., None] * k)[..., None] * error[..., None, :]
        return state, scale * jnp.sum(q[..., None] * state, axis=-2)

    starts = jnp.diff(document, axis=1, prepend=0)
    tokens = [x.astype(jnp.float32).swapaxes(0, 1) for x in (q, k, v, g, beta, starts)]
    state, out = lax.scan(step, state, tokens)
    return out.swapaxes(0, 1).astype(v.dtype), state


def run(inputs: Operands, scale: float) -> tuple[Array, Array]:
    """Runs the chunkwise delta rule in spans whose intermediates fit a CPU's cache."""
    q, k, v, g, beta, state, document = inputs
    (batch, time), span = document.shape, xla_blocks().delta_span
    if span is None or time <= 2 * span:
        return chunked.run(Driver(scale), inputs)
    count, heads = -(-time // span), q.shape[2]

    def spans(x: Array, **mode: str) -> Array:
        x = pad_to(x, 1, count * span, **mode)
        # Flat, or XLA would copy the whole of it into the layout that a span wants.
        return x.reshape(batch, count, -1).swapaxes(0, 1).reshape(count, -1)

    def run_span(mild: bool, state: Array, tokens: tuple) -> tuple[Array, Array]:
        q, k, v, g, beta = (x.reshape(batch, span, heads, -1) for x in tokens[0])
        own = Operands(q, k, v, g, beta[..., 0], state, tokens[1])
        out, state = chunked.run(Driver(scale, mild), own)
        return state, out.ravel()

    def advance(state: Array, tokens: tuple) -> tuple[Array, Array]:
        # Rematerialising a span is faster than saving its intermediates.
        factored, general = (jax.checkpoint(functools.partial(run_span, x)) for x in (True, False))
        if g.shape[-1] == 1 or k.dtype != jnp.float32:  # in bf16, its gradients would not cancel
            return general(state, tokens)
        by_chunk = tokens[0][3].reshape(batch, -1, xla_blocks().delta_chunk, *g.shape[2:])
        is_mild = jnp.abs(by_chunk).sum(axis=2).max() <= MAX_MILD_LOG_DECAY
        return lax.cond(is_mild, factored, general, state, tokens)

    document = spans(document, mode="edge").reshape(count, batch, span)
    document -= jnp.pad(document[:-1, :, -1:], ((1, 0), (0, 0), (0, 0)))
    state, out = lax.scan(advance, state, (tuple(map(spans, (q, k, v, g, beta))), document))
    out = out.reshape(count, batch, -1).swapaxes(0, 1).reshape(batch, -1, *v.shape[2:])
    return out[:, :time], state
