"""The chunkwise delta rule on a TPU: one Pallas kernel for each pass, with the state in VMEM.

A TPU runs its grid in order on one core, so nothing is gained by preparing chunks apart. A grid
step instead takes several chunks through all of `tile`'s stages, and no intermediate reaches
memory. The backward pass prepares each chunk again, and needs only the state that entered it.

Arrays by token stay [batch, time, head * width], in which a head is whole tiles of 128 lanes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvlab.kernels_pallas.blocks import (
    LANES,
    TOO_WIDE,
    first_fitting,
    halvings,
    tiled_bytes,
    tpu_blocks,
)
from kvlab.kernels_pallas.delta_rule import tile, xla
from kvlab.kernels_pallas.padding import pad_to, power_of_two, round_up

HeadTiles = Any  # a pytree of arrays by token, and by chunk: [batch, head, chunk, rows, columns]


class ScanPlan(NamedTuple):
    """The static parameters of a call's kernels."""

    size: int  # tokens in a chunk
    chunks: int  # in a grid step
    heads: int  # in a grid step
    scale: float
    interpret: bool


def unsupported(q: Array, k: Array, v: Array) -> str | None:
    return None if _step_sizes(k, v) else TOO_WIDE


def _step_sizes(k: Array, v: Array) -> tuple[int, int, int] | None:
    """Returns a chunk's tokens, and a grid step's most chunks and heads, or None if none fit."""
    (_, time, heads, key), table = k.shape, tpu_blocks()
    if time == 1:
        sizes = [(1, 1, n) for n in range(table.delta_step_heads, 0, -1) if heads % n == 0]
    else:
        chunks = halvings(min(table.delta_chunk, power_of_two(time)), 16)
        sizes = [(size, n, 1) for size in chunks for n in halvings(table.delta_chunks, 1)]
    return first_fitting(sizes, lambda x: _vmem_bytes(*x, key, v.shape[3]))


def _vmem_bytes(size: int, chunks: int, heads: int, key: int, value: int) -> int:
    """Bounds the backward kernel, which is the larger, with every array in float32."""
    keys, values = tiled_bytes(size, key), tiled_bytes(size, value)
    state, row = tiled_bytes(round_up(key, LANES), value), tiled_bytes(1, size)
    # q, k, g and their gradients; v, d_out and dv; and the state that entered the chunk.
    chunk = 6 * keys + 3 * values + 3 * row + (state if size > 1 else 0)
    live = 5 * state + 40 * max(keys, values) + 30 * tiled_bytes(size, size)  # of one chunk
    return 2 * heads * (chunks * chunk + 2 * state) + live  # the pipeline holds two of each block


def run(inputs: tile.Operands, scale: float, interpret: bool) -> tuple[Array, Array]:
    q, k, v, g, beta, state, document = inputs
    (batch, time, heads, key), value, sizes = k.shape, v.shape[3], _step_sizes(k, v)
    assert sizes is not None
    size, max_chunks, together = sizes
    if time == 1:
        return _step(ScanPlan(1, 1, together, scale, interpret), inputs)
    steps = pl.cdiv(pl.cdiv(time, size), max_chunks)
    plan = ScanPlan(size, pl.cdiv(time, size * steps), 1, scale, interpret)
    length = steps * plan.chunks * size

    def by_token(x: Array) -> Array:
        return _side_by_side(pad_to(x, 1, length))

    def rows(x: Array) -> Array:
        return pad_to(x, 1, length).mT.reshape(batch, heads, -1, 1, size)

    document = pad_to(document, 1, length, mode="edge").reshape(batch, 1, -1, 1, size)
    incoming = jnp.pad(document[:, :, :-1, :, -1:], ((0, 0), (0, 0), (1, 0), (0, 0), (0, 0)))
    document = jnp.repeat(document - incoming, heads, axis=1)
    g = by_token(g) if g.shape[3] > 1 else rows(g[..., 0])
    chunks = tile.Chunk(by_token(q), by_token(k), g, rows(beta), document)
    state, out = _chunks(plan, _in_whole_lanes(state), chunks, by_token(v))
    return out.reshape(batch, length, heads, -1)[:, :time, :, :value], state[..., :key, :value]


def _side_by_side(x: Array) -> Array:
    return pad_to(x, 3, round_up(x.shape[3], LANES)).reshape(*x.shape[:2], -1)


def _in_whole_lanes(state: Array) -> Array:
    key, value = (round_up(size, LANES) for size in state.shape[2:])
    return pad_to(pad_to(state, 2, key), 3, value)


def _prepared(chunk: tile.Chunk, scale: float) -> tuple[tile.Transition, tile.Solved]:
    scores, edges = tile.pair(chunk.document, chunk.q, chunk.k, chunk.g, scale, mild=False)
    matrices, solved = tile.solve(scores, chunk.beta, chunk.document, scale, chunk.k.dtype)
    return tile.Transition(edges, *matrices), solved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunks(plan: ScanPlan, state: Array, chunks: tile.Chunk, v: Array) -> tuple[Array, Array]:
    return _forward(plan, state, chunks, v, for_backward=False)[0]


def _forward(
    plan: ScanPlan, state: Array, chunks: tile.Chunk, v: Array, for_backward: bool = True
) -> tuple[tuple[Array, Array], HeadTiles]:
    def advance(state: Array, chunk: tile.Chunk, v: Array) -> tuple[Array, HeadTiles]:
        state, (out, _, entered) = tile.advance(state, _prepared(chunk, plan.scale)[0], v)
        return state, (out, entered if for_backward else None)

    states = jax.ShapeDtypeStruct((*chunks.beta.shape[:3], *state.shape[2:]), v.dtype)
    outputs = v, states if for_backward else None
    state, (out, states) = _scan(plan, "delta_rule", advance, state, (chunks, v), outputs)
    return (state, out), (chunks, v, states)


def _backward(plan: ScanPlan, saved: HeadTiles, cotangents: tuple[Array, Array]) -> HeadTiles:
    def retreat(d_state: Array, chunk: tile.Chunk, *rest: Array) -> tuple[Array, HeadTiles]:
        (q, k, g, beta, document), (v, state, d_out) = chunk, rest
        transition, solved = _prepared(chunk, plan.scale)
        error = tile.error_of(state, transition.edges, v).astype(v.dtype)
        d_state, found = tile.advance_backward(d_state, transition, d_out)
        d_pairs, d_edges, dv, d_beta = tile.solve_backward(
            solved, beta, document, state, error, d_out, *found, plan.scale
        )
        dq, dk, dg = tile.decay_backward(document, d_pairs, g, q, k, d_edges, mild=False)
        return d_state, (tile.Chunk._make((dq, dk, dg, d_beta, None)), dv)

    (chunks, v, states), (d_state, d_out) = saved, cotangents
    inputs, outputs = (chunks, v, states, d_out), (chunks._replace(document=None), v)
    d_state, found = _scan(plan, "delta_rule_backward", retreat, d_state, inputs, outputs, True)
    return d_state, *found


_chunks.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(plan: ScanPlan, inputs: tile.Operands) -> tuple[Array, Array]:
    q, k, v, g, beta, state, _ = inputs
    (batch, _, heads, key), value = k.shape, v.shape[3]
    q, k = plan.scale * q.astype(g.dtype), k.astype(g.dtype)
    token = jnp.broadcast_arrays(q, k, g, beta[..., None])
    *token, values = map(_side_by_side, (*token, v.astype(g.dtype)))
    state = _in_whole_lanes(state)
    state, out = _scan(plan, "delta_rule_step", tile.step, state, (tuple(token), values), values)
    return out.reshape(batch, 1, heads, -1)[..., :value].astype(v.dtype), state[..., :key, :value]


def _step_backward(plan: ScanPlan, inputs: HeadTiles, cotangents: tuple[Array, Array]) -> HeadTiles:
    return jax.vjp(functools.partial(xla.reference, scale=plan.scale), inputs)[1](cotangents)


_step.defvjp(lambda plan, inputs: (_step(plan, inputs), inputs), _step_backward)


def _scan(
    plan: ScanPlan,
    name: str,
    function: Callable[..., tuple[Array, HeadTiles]],
    state: Array,
    inputs: HeadTiles,
    outputs: HeadTiles,
    reverse: bool = False,
) -> tuple[Array, HeadTiles]:
    """Carries each head's state through function(state, *a chunk of each input).

    Its other results have the shapes and dtypes of `outputs`.
    """
    batch, heads = state.shape[:2]
    steps = inputs[-1].shape[1] // (plan.chunks * plan.size)

    def place(ref: Any, head: int, chunk: Any) -> tuple[Any, Any]:
        if len(ref.shape) > 2:
            return head, chunk
        width = ref.shape[1] // plan.heads
        first = pl.multiple_of(chunk * plan.size, plan.size) if plan.chunks > 1 else 0
        return pl.ds(first, plan.size), pl.ds(head * width, width)

    def kernel(initial: Any, inputs: HeadTiles, carried: Any, outputs: HeadTiles) -> None:
        # An output block stays in VMEM while its index is unchanged.
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            carried[...] = initial[...]

        def advance(head: int, number: Any, _: None) -> None:
            chunk = plan.chunks - 1 - number if reverse else number
            tiles = jax.tree.map(lambda ref: ref[place(ref, head, chunk)], inputs)
            carried[head], results = function(carried[head], *tiles)
            for ref, x in zip(*map(jax.tree.leaves, (outputs, results)), strict=True):
                ref[place(ref, head, chunk)] = x

        for head in range(plan.heads):
            lax.fori_loop(0, plan.chunks, functools.partial(advance, head), None)

    def spec(x: Any) -> pl.BlockSpec:
        def index(row: Array, head: Array, step: Array) -> tuple[Any, ...]:
            step = steps - 1 - step if reverse else step
            return (row, step, head) if x.ndim == 3 else (row, head, step, 0, 0)

        by_token = None, plan.chunks * plan.size, x.shape[2] // heads * plan.heads
        by_chunk = None, plan.heads, plan.chunks, *x.shape[3:]
        return pl.BlockSpec(by_token if x.ndim == 3 else by_chunk, index)

    state_spec = pl.BlockSpec((None, plan.heads, *state.shape[2:]), lambda *at: (*at[:2], 0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, outputs)),
        grid=(batch, heads // plan.heads, steps),
        in_specs=[state_spec, jax.tree.map(spec, inputs)],
        out_specs=(state_spec, jax.tree.map(spec, outputs)),
        input_output_aliases={0: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=plan.interpret and pltpu.InterpretParams(detect_races=True),
        name=name,
    )(state, inputs)
