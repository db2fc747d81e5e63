"""The reference gated delta rule in recurrent form, one token at a time."""

import jax.numpy as jnp
from jax import Array, lax


def run(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, document: Array, scale: float
) -> tuple[Array, Array]:
    """Returns the outputs and final state. `g` has a channel axis, of size 1 for a scalar decay."""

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
