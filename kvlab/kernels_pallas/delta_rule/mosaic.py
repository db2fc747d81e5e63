"""The delta rule in Mosaic GPU, for Hopper in bf16: joins its kernels into a differentiable call.

The kernels know only a decay for each channel, and no documents. A scalar decay is repeated, and a
document starts with a decay to exactly 0. Since every exponent is a plain sum of log decays, and
none a difference, that resets the state without disturbing any other.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.delta_rule import mosaic_backward as backward
from kvlab.kernels_pallas.delta_rule import mosaic_forward as forward
from kvlab.kernels_pallas.delta_rule import xla
from kvlab.kernels_pallas.delta_rule.tile import LOWEST_LOG_DECAY, Operands
from kvlab.kernels_pallas.mosaic import TILE
from kvlab.kernels_pallas.padding import pad_to, round_up
from kvlab.kernels_pallas.target import compute_capability

_WIDEST = 128  # a program holds this many rows of the state in registers


def unsupported(q: Array, k: Array, v: Array) -> str | None:
    if compute_capability() not in (None, (9, 0)):  # the interpreter has none
        return "its Mosaic GPU kernels need a Hopper card"
    if jnp.result_type(q, k, v) != jnp.bfloat16 or max(k.shape[3], v.shape[3]) > _WIDEST:
        return f"its Mosaic GPU kernels take bfloat16 heads of up to {_WIDEST}"
    return None


def run(inputs: Operands, scale: float, interpret: bool) -> tuple[Array, Array]:
    q, k, v, g, beta, state, document = inputs
    (batch, time, heads, key), value = k.shape, v.shape[3]
    if time == 1:  # a step has no matrix product, and XLA fuses it
        return xla.reference(inputs, scale)
    length, key_width, value_width = (round_up(x, TILE) for x in (time, key, value))

    def by_token(x: Array, width: int) -> Array:
        return pad_to(pad_to(x, 1, length), 3, width).reshape(batch, length, -1)

    starts = jnp.diff(document, axis=1, prepend=0)[..., None, None] != 0
    g = by_token(jnp.where(starts, LOWEST_LOG_DECAY, jnp.broadcast_to(g, k.shape)), key_width)
    keep = jnp.exp(g.reshape(batch, -1, TILE, heads, key_width).sum(axis=2))
    q, k, v = by_token(q, key_width), by_token(k, key_width), by_token(v, value_width)
    beta, state = pad_to(beta, 1, length).mT, pad_to(pad_to(state, 2, key_width), 3, value_width)
    out, state = _chunks(scale, interpret, q, k, v, g, keep, beta, state)
    return out.reshape(batch, length, heads, -1)[:, :time, :, :value], state[..., :key, :value]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunks(scale: float, interpret: bool, *inputs: Array) -> tuple[Array, Array]:
    return _forward(scale, interpret, *inputs, for_backward=False)[0]


def _forward(
    scale: float, interpret: bool, *inputs: Array, for_backward: bool = True
) -> tuple[tuple[Array, Array], Any]:
    q, k, v, g, keep, beta, state = inputs
    prepared, solved = forward.prepare(q, k, g, beta, scale, for_backward, interpret)
    counts = (2, 1) if for_backward else (1, 0)
    scan = forward.scan(forward.advance, "delta_rule_scan", counts, False, interpret)
    state, ((out, *errors), states) = scan(state, prepared, keep, v)
    return (out, state), (q, k, g, keep, beta, prepared, solved, *errors, *states)


def _backward(scale: float, interpret: bool, saved: Any, cotangents: tuple[Array, Array]) -> Any:
    (q, k, g, keep, beta, prepared, solved, errors, states), (d_out, d_state) = saved, cotangents
    scan = forward.scan(backward.advance, "delta_rule_scan_backward", (1, 1), True, interpret)
    d_state, ((d_written,), (d_states,)) = scan(d_state, prepared, keep, d_out)
    d_pairs, d_edges, d_keep, dv, d_beta = backward.solve(
        beta, solved, (errors, d_out, d_written), (states, d_states), scale, interpret
    )
    dq, dk, dg = backward.decay(q, k, g, d_pairs, d_edges, interpret)
    return dq, dk, dv, dg, d_keep, d_beta, d_state


_chunks.defvjp(_forward, _backward)
