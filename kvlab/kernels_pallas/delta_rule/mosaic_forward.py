"""Hopper's forward kernels: `tile.pair` and `tile.solve` for every chunk, and then `tile.advance`.

Arrays by token are [batch, time, head * width], and a chunk's matrices [batch, head, time, 64].

`dot` is the only place that calls `wgmma`. It fences before, so that the product sees what was just
stored, and it waits after, so that its operands may be overwritten at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvlab.kernels_pallas import mosaic
from kvlab.kernels_pallas.blocks import gpu_blocks
from kvlab.kernels_pallas.delta_rule.pair_scores import are_siblings, is_odd, to_border
from kvlab.kernels_pallas.delta_rule.tile import LOWEST_LOG_DECAY
from kvlab.kernels_pallas.mosaic import TILE, WARPGROUP, by_row, plgpu, put, read, shared, write
from kvlab.kernels_pallas.online_softmax import LOG2_E

LEVELS = TILE.bit_length() - 1


def dot(*pairs: tuple[Any, Any]) -> Array:
    """Returns the sum of the products of pairs of tiles in shared memory."""

    def product(total: Any) -> Array:
        for a, b in pairs:
            plgpu.wgmma(total, a, b)
        return total[...]

    plgpu.commit_smem()
    return pl.run_scoped(
        product, plgpu.ACC((pairs[0][0].shape[0], pairs[0][1].shape[1]), jnp.float32)
    )


def transposed(ref: Any) -> Any:
    """Returns a transposed view. A float32 tile can be transposed only as a right operand."""
    return ref.transpose((1, 0))


def like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def grid() -> tuple[Array, Array]:
    return mosaic.indices((TILE, TILE))


def part(number: Any) -> Any:
    """Returns a chunk's tokens, or a tile's columns."""
    return pl.ds(number * TILE, TILE)


class Summands(NamedTuple):
    """A float32 tile as two bf16 terms, which keep 16 bits, and room for a mask to sum them by."""

    high: Any
    low: Any
    mask: Any

    @classmethod
    def shared(cls) -> "Summands":
        return cls(*[mosaic.shared()] * 3)

    def hold(self, x: Array) -> "Summands":
        bits = lax.bitcast_convert_type(x, jnp.int32) & -(1 << 16)
        high = lax.bitcast_convert_type(bits, jnp.float32)
        put(self.high, high)
        put(self.low, x - high)
        return self

    def hold_log_decays(self, g: Any) -> None:
        self.hold(LOG2_E * jnp.maximum(mosaic.read(g), LOWEST_LOG_DECAY))

    def sum_over(self, mask: Array) -> Array:
        """Returns masked sums: row i adds the rows j where mask[i, j]."""
        put(self.mask, jnp.where(mask, 1.0, 0.0))
        return dot((self.mask, self.low), (self.mask, self.high))

    def decay_over(self, mask: Array) -> Array:
        return jnp.exp2(self.sum_over(mask))


class Prepared(NamedTuple):
    """`tile.Transition` without `keep`, in the same notation."""

    recall: Any
    read: Any
    write: Any
    solve: Any
    mix: Any


def level_operands(q: Any, k: Any, g: Summands, level: Array, left: Any, right: Any) -> Array:
    """Stores the two operands of one level of the pair scores, and returns their decay."""
    i, j = grid()
    decay, keys = g.decay_over(to_border(i, j, level)), read(k, optimized=True)
    put(left, jnp.where(is_odd(i, level), read(q, optimized=True), keys) * decay)
    put(right, keys * decay)
    return decay


def prepare(
    q: Array, k: Array, g: Array, beta: Array, scale: float, for_backward: bool, interpret: bool
) -> tuple[Prepared, tuple[Array, ...]]:
    """Returns each chunk's transition and, for the backward pass, kk^T and the inverse X."""
    batch, heads, time = beta.shape
    parts = k.shape[2] // heads // TILE

    def kernel(place: Any, q_in: Any, k_in: Any, g_in: Any, beta: Any, out: Any, smem: Any) -> None:
        (row, chunk, head), (prepared, solved) = place, out
        q, k, g, left, right, inverses = smem

        summed = inverses[2]  # qk + kk^T. In registers, it would spill.

        def add(found: Array, where: Array) -> None:
            put(summed, read(summed, optimized=True) + jnp.where(where, found, 0.0))

        def add_part(number: Array, _: None) -> None:
            at = row, part(chunk), part(head * parts + number)
            g.hold_log_decays(g_in.at[at])
            put(q, read(q_in.at[at]))
            put(k, read(k_in.at[at]))
            write(prepared.write.at[at], g.decay_over(jnp.less(*grid())) * read(k, optimized=True))
            since_start = g.decay_over(jnp.greater_equal(*grid()))
            write(prepared.recall.at[at], since_start * read(k, optimized=True))
            write(prepared.read.at[at], scale * since_start * read(q, optimized=True))
            add(dot((q, transposed(k))), jnp.equal(*grid()))

            def add_level(level: Array, _: None) -> None:
                level_operands(q, k, g, level, left, right)
                add(dot((left, transposed(right))), are_siblings(*grid(), level))

            lax.fori_loop(0, LEVELS, add_level, None)

        put(summed, mosaic.full((TILE, TILE), 0))
        lax.fori_loop(0, parts, add_part, None)
        at, (i, j), scores = (row, head, part(chunk)), grid(), read(summed, optimized=True)
        write(prepared.mix.at[at], jnp.where(i >= j, scale * scores, 0.0))
        upper = jnp.where(i < j, scores, 0.0)
        if solved:
            write(solved[0].at[at], upper)
        inverse = _invert(mosaic.by_column(beta.at[at]) * upper, *inverses)
        write(prepared.solve.at[at], inverse * mosaic.by_column(beta.at[at]))
        if solved:
            write(solved[1].at[at], inverse)

    square = jax.ShapeDtypeStruct((batch, heads, time, TILE), k.dtype)
    edge, inverses = like(k), [shared(dtype=jnp.float32)] * 3
    return mosaic.call(
        kernel,
        "delta_rule_prepare",
        {"row": batch, "chunk": time // TILE, "head": heads},
        (Prepared(edge, edge, edge, square, square), (square, square) if for_backward else ()),
        (shared(), shared(), Summands.shared(), shared(), shared(), inverses),
        interpret,
    )(q, k, g, beta)


def _invert(upper: Array, inverse: Any, its_transpose: Any, work: Any) -> Array:
    """Returns (I + upper^T)^-1 as `tile` does, in TF32.

    TF32 multiplies only as a @ b.T, so the inverse is carried together with its transpose.
    """

    def merge(level: Array, _: None) -> None:
        put(work, jnp.where(are_siblings(*grid(), level), upper, 0.0))
        put(work, dot((inverse, transposed(work))))
        update = dot((work, transposed(its_transpose)))
        its_update = dot((its_transpose, transposed(work)))
        put(inverse, read(inverse, optimized=True) - update)
        put(its_transpose, read(its_transpose, optimized=True) - its_update)

    i, j = grid()
    put(inverse, jnp.where(i == j, 1.0, 0.0))
    put(its_transpose, jnp.where(i == j, 1.0, 0.0))
    lax.fori_loop(0, LEVELS, merge, None)
    return read(inverse, optimized=True)


class Outputs(NamedTuple):
    """What a step of `scan` may write: tiles of 64 values by token, and by key for each chunk."""

    by_token: tuple[Any, ...]
    by_key: tuple[Any, ...]


def scan(
    advance: Callable[[Array, Prepared, Any, Outputs, Any, Any], Array],
    name: str,
    counts: tuple[int, int],
    reverse: bool,
    interpret: bool,
) -> Callable[..., tuple[Array, Outputs]]:
    """Returns a kernel that carries 64 columns of a head's state through its chunks, in registers.

    `advance(state, transition, values, outputs, state's tile, spare tile)` returns what a chunk
    adds to the decayed state. `counts` says how many outputs there are of each kind.
    """

    def kernel(
        place: Any, initial: Any, chunks: Any, keep: Any, x: Any, out: Any, smem: Any
    ) -> None:
        (row, head, number), (final, outputs) = place, out
        count, key = keep.shape[1], initial.shape[2]
        columns = head * (initial.shape[3] // TILE) + number

        def chunk_at(step: Array) -> Array:
            return count - 1 - step if reverse else step

        def step(index: tuple[Array], *tiles: Any) -> Array:
            *transition, values, state = tiles
            chunk = chunk_at(index[0])
            places = Outputs(
                tuple(y.at[row, part(chunk), part(columns)] for y in outputs.by_token),
                tuple(y.at[row, head, chunk, :, part(number)] for y in outputs.by_key),
            )
            decay = read(keep.at[row, chunk, head], WARPGROUP.reduce(1))
            added = advance(state, Prepared(*transition), values, places, *smem)
            return by_row(decay) * state + added

        def spec(width: int, column: Any) -> Any:
            swizzle = mosaic.swizzled(x.dtype)
            return plgpu.BlockSpec(
                (TILE, width), lambda i: (chunk_at(i), column), transforms=swizzle
            )

        pipeline = plgpu.emit_pipeline(
            step,
            grid=(count,),
            in_specs=[*[spec(key, head)] * 3, *[spec(TILE, 0)] * 2, spec(TILE, columns)],
            max_concurrent_steps=gpu_blocks().mosaic_delta_stages,
            init_carry=read(initial.at[row, head, :, part(number)]),
        )
        sources = [*(y.at[row] for y in chunks[:3]), *(y.at[row, head] for y in chunks[3:])]
        write(final.at[row, head, :, part(number)], pipeline(*sources, x.at[row]))

    def run(state: Array, chunks: Prepared, keep: Array, x: Array) -> tuple[Array, Outputs]:
        batch, heads, key, value = state.shape
        by_key = jax.ShapeDtypeStruct((batch, heads, keep.shape[1], key, value), x.dtype)
        outputs = Outputs((like(x),) * counts[0], (by_key,) * counts[1])
        return mosaic.call(
            kernel,
            name,
            {"row": batch, "head": heads, "values": value // TILE},
            (like(state), outputs),
            (shared(key), shared()),
            interpret,
        )(state, chunks, keep, x)

    return run


def advance(state: Array, chunk: Prepared, v: Any, out: Outputs, held: Any, work: Any) -> Array:
    """Writes the output and, if there are places for them, V - (K exp G) S and S."""
    put(held, state)
    error = read(v, optimized=True) - dot((chunk.recall, held))
    if out.by_key:
        write(out.by_token[1], error)
        write(out.by_key[0], state)
    put(work, dot((chunk.solve, put(work, error))))
    write(out.by_token[0], dot((chunk.read, held), (chunk.mix, work)))
    return dot((transposed(chunk.write), work))
