"""Hopper's backward kernels, which are the three `_backward` functions of `tile`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas import mosaic
from kvlab.kernels_pallas.delta_rule.mosaic_forward import (
    LEVELS,
    Outputs,
    Prepared,
    Summands,
    dot,
    grid,
    level_operands,
    like,
    part,
    transposed,
)
from kvlab.kernels_pallas.delta_rule.pair_scores import are_siblings, is_odd, to_border
from kvlab.kernels_pallas.mosaic import TILE, WARPGROUP, by_row, put, read, shared, write


def advance(
    d_next: Array, chunk: Prepared, d_out: Any, out: Outputs, held: Any, work: Any
) -> Array:
    """Writes the gradients of the pseudo-values E and of the next state."""
    write(out.by_key[0], d_next)
    d_written = dot((transposed(chunk.mix), d_out), (chunk.write, put(held, d_next)))
    write(out.by_token[0], d_written)
    put(work, -dot((transposed(chunk.solve), put(work, d_written))))
    return dot((transposed(chunk.read), d_out), (transposed(chunk.recall), work))


def solve(
    beta: Array,
    solved: tuple[Array, ...],
    by_token: tuple[Array, ...],
    by_key: tuple[Array, ...],
    scale: float,
    interpret: bool,
) -> tuple[Array, tuple[Array, ...], Array, Array, Array]:
    """Returns the gradients of the pair scores, the three edges, `keep`, v and beta.

    `by_token` is the errors and the gradients of O and E, and `by_key` the states and theirs.
    """
    batch, heads, chunks, key, value = by_key[0].shape
    key_parts, value_parts = key // TILE, value // TILE

    def kernel(place: Any, beta: Any, solved: Any, by_token: Any, by_key: Any, *rest: Any) -> None:
        (row, chunk, head), (d_pairs_out, d_edges, d_keep, dv_out, d_beta_out) = place, rest[0]
        kk_transposed, inverse, work, state, d_next, by_value = rest[1]
        square = row, head, part(chunk)
        put(kk_transposed, read(solved[0].at[square]))
        put(inverse, read(solved[1].at[square]))
        strengths = by_row(read(beta.at[square], WARPGROUP.reduce(1)))
        d_beta = mosaic.full((TILE,), 0, WARPGROUP.reduce(1))
        for number, (written, d_out, dv) in enumerate(by_value):
            at = row, part(chunk), part(head * value_parts + number)
            error = read(by_token[0].at[at])
            put(d_out, read(by_token[1].at[at]))
            # E solves (I + beta kk) E = beta error.
            put(written, dot((inverse, put(work, strengths * error))))
            remainder = error - dot((transposed(kk_transposed), written))
            d_right = dot((transposed(inverse), put(work, read(by_token[2].at[at]))))
            d_beta += jnp.sum(d_right * remainder, axis=1)
            write(dv_out.at[at], strengths * d_right)
            put(dv, strengths * d_right)
        write(d_beta_out.at[square], d_beta)
        d_qk = dot(*((d_out, transposed(written)) for written, d_out, _ in by_value))
        d_kk = dot(*((written, transposed(dv)) for written, _, dv in by_value))
        write(d_pairs_out.at[square], jnp.where(jnp.greater_equal(*grid()), scale * d_qk, -d_kk))

        def edges(number: Array, _: None) -> None:
            kept = mosaic.full((TILE,), 0, WARPGROUP.reduce(1))
            for index, tiles in enumerate(zip(state, d_next, strict=True)):
                both = [read(x.at[row, head, chunk, part(number), part(index)]) for x in by_key]
                kept += jnp.sum(both[0] * both[1], axis=1)
                for ref, x in zip(tiles, both, strict=True):
                    put(ref, x)
            write(d_keep.at[row, chunk, head, part(number)], kept)
            written, d_out, dv = zip(*by_value, strict=True)
            terms = (-1, dv, state), (scale, d_out, state), (1, written, d_next)
            for ref, (factor, left, right) in zip(d_edges, terms, strict=True):
                found = dot(*zip(left, map(transposed, right), strict=True))
                write(ref.at[row, part(chunk), part(head * key_parts + number)], factor * found)

        lax.fori_loop(0, key_parts, edges, None)

    edge = jax.ShapeDtypeStruct((batch, chunks * TILE, heads * key), by_key[0].dtype)
    keep = jax.ShapeDtypeStruct((batch, chunks, heads, key), beta.dtype)
    tiles = [shared()] * value_parts
    return mosaic.call(
        kernel,
        "delta_rule_solve_backward",
        {"row": batch, "chunk": chunks, "head": heads},
        (like(solved[0]), (edge,) * 3, keep, like(by_token[0]), like(beta)),
        (shared(), shared(), shared(), tiles, tiles, [[shared()] * 3] * value_parts),
        interpret,
    )(beta, solved, by_token, by_key)


def decay(
    q: Array, k: Array, g: Array, d_pairs: Array, d_edges: tuple[Array, ...], interpret: bool
) -> tuple[Array, Array, Array]:
    """Returns the gradients of q, k and g. A program takes 64 key channels of a chunk."""
    batch, heads, time, _ = d_pairs.shape
    parts = k.shape[2] // heads // TILE

    def kernel(place: Any, inputs: Any, d_pairs_in: Any, d_edges: Any, out: Any, smem: Any) -> None:
        row, chunk, number = place
        # The three sums stay in shared memory, since a level's work fills the registers.
        q, k, g, d_exponent, left, right, d_pairs, d_level, (dq, dk, dg) = smem
        at, (i, j) = (row, part(chunk), part(number)), grid()
        d_recall, d_read, d_write = (x.at[at] for x in d_edges)

        def own(ref: Any) -> Array:
            return read(ref, optimized=True)

        def add(to_q: Array, to_k: Array, reach: Array) -> None:
            """Adds gradients of decayed q and k, whose decay came from the g that `reach` masks."""
            put(dq, own(dq) + to_q)
            put(dk, own(dk) + to_k)
            found = d_exponent.hold(own(q) * to_q + own(k) * to_k).sum_over(reach)
            put(dg, own(dg) + found)

        put(q, read(inputs[0].at[at]))
        put(k, read(inputs[1].at[at]))
        g.hold_log_decays(inputs[2].at[at])
        put(d_pairs, read(d_pairs_in.at[row, lax.div(number, parts), part(chunk)]))
        d_diagonal = by_row(jnp.sum(jnp.where(i == j, own(d_pairs), 0.0), axis=1))
        put(dq, d_diagonal * own(k))
        dk_write = g.decay_over(i < j) * read(d_write)
        put(dk, d_diagonal * own(q) + dk_write)
        put(dg, d_exponent.hold(own(k) * dk_write).sum_over(i > j))
        since_start = g.decay_over(i >= j)
        add(since_start * read(d_read), since_start * read(d_recall), i <= j)

        def add_level(level: Array, _: None) -> None:
            i, j = grid()
            put(d_level, jnp.where(are_siblings(i, j, level), own(d_pairs), 0.0))
            factor, odd = level_operands(q, k, g, level, left, right), is_odd(i, level)
            d_left = factor * dot((d_level, right))
            d_right = factor * dot((transposed(d_level), left))
            to_k = jnp.where(odd, d_right, d_left + d_right)
            add(jnp.where(odd, d_left, 0.0), to_k, to_border(j, i, level))

        lax.fori_loop(0, LEVELS, add_level, None)
        for ref, total in zip(out, (dq, dk, dg), strict=True):
            write(ref.at[at], own(total))

    sums = [shared(dtype=jnp.float32)] * 3
    return mosaic.call(
        kernel,
        "delta_rule_decay_backward",
        {"row": batch, "chunk": time // TILE, "keys": heads * parts},
        tuple(map(like, (q, k, g))),
        (shared(), shared(), Summands.shared(), Summands.shared(), *[shared()] * 4, sums),
        interpret,
    )((q, k, g), d_pairs, d_edges)
