"""Split-KV decode attention as a Mosaic GPU kernel, for Ampere and every later card.

As in the Triton kernel, a program runs an online softmax for some heads over every nth block of
slots. Its products are `mma`, whose 16 rows suit a group's few heads and which all cards have.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvlab.kernels_pallas import mosaic
from kvlab.kernels_pallas.blocks import gpu_blocks
from kvlab.kernels_pallas.decode import mosaic_tiles, tile
from kvlab.kernels_pallas.decode.mosaic_tiles import STRIP, SlotBlock, in_blocks, stored, tile_count
from kvlab.kernels_pallas.decode.scores import (
    DotScores,
    Scores,
    Values,
    unchanged,
    value_parts,
)
from kvlab.kernels_pallas.mosaic import TILE, by_row, plgpu
from kvlab.kernels_pallas.online_softmax import LOG2_E, MASKED, OnlineSoftmax
from kvlab.kernels_pallas.padding import pad_to
from kvlab.kernels_pallas.target import compute_capability

ROWS = 16  # of an `mma`
_MAX_TILES = 10  # of keys or of values, whose sums take 8 registers each
_FIXED_BYTES, _STAGING_BYTES = 4 << 10, 23 << 10  # for weights and reductions, and for a `Scratch`


class GridPlan(NamedTuple):
    """How the kernel divides heads and slots between programs."""

    total_heads: int
    heads: int  # in a program
    splits: int
    streamed: tuple[int, ...]  # the parts that the pipeline loads, among the keys and then values
    stages: int
    interpret: bool


def unsupported(scores: Scores, values: Values, is_pooled: bool = False) -> str | None:
    if is_pooled:
        return "Mosaic GPU does not read a pool of slots"
    if not isinstance(scores, DotScores):
        return "Mosaic GPU does not rebuild keys"
    dtypes = {stored(x).dtype.name for x in (*scores.keys, *(values or ()))}
    if scores.queries[0].dtype != jnp.bfloat16 or dtypes - {"bfloat16", "int8"}:
        return "Mosaic GPU takes bfloat16 queries, and a bfloat16 or quantised cache"
    if any(getattr(x, "bits", None) == 3 for x in (*scores.keys, *(values or ()))):
        return "Mosaic GPU does not read 3-bit codes"
    if max(sum(map(tile_count, x)) for x in (scores.keys, values or ())) > _MAX_TILES:
        return "one head's part of the cache is too wide for a program's registers"
    return None


def _plan(scores: DotScores, values: Values, interpret: bool) -> GridPlan:
    (batch, heads, _), table = scores.queries[0].shape, gpu_blocks().mosaic_decode
    parts, cached = [*map(stored, (*scores.keys, *(values or ())))], [*(values or ())]
    scores.map(unchanged, cached.append, unchanged)
    max_heads = min(ROWS, max(heads // x.shape[1] for x in parts))
    count = tile.heads_together(heads, cached, max_heads)[0]
    sizes = {  # of a block of each part that could stream
        index: x.shape[2] * TILE * x.dtype.itemsize
        for index, x in enumerate(parts)
        if x.shape[2] % TILE == x.shape[3] % TILE == 0 and heads // x.shape[1] >= count
    }
    room = (
        (table.kibibytes << 10) - _FIXED_BYTES - 2 * ROWS * TILE * sum(map(tile_count, scores.keys))
    )
    if sum(sizes.values()) > room or _needs_staging(parts, sizes):
        room -= _STAGING_BYTES
    streamed, stage_bytes = [], 0
    for index, size in sizes.items():
        if stage_bytes + size <= room:
            streamed.append(index)
            stage_bytes += size
    stages = max(min(table.stages, room // max(stage_bytes, 1)), 1)
    splits = max(table.programs // (batch * heads // count), 1)
    splits = min(splits, pl.cdiv(parts[0].shape[3], TILE))
    return GridPlan(heads, count, splits, tuple(streamed), stages, interpret)


def _needs_staging(parts: list[Any], streamed: Collection[int]) -> bool:
    """Returns whether any part is not ready for the tensor cores as the pipeline leaves it."""
    return len(streamed) < len(parts) or any(stored(x).dtype != jnp.bfloat16 for x in parts)


def attend(
    scores: DotScores,
    values: Values,
    lengths: Array,
    spans: None,
    keep_logits: bool,
    interpret: bool,
) -> tuple[OnlineSoftmax, Array | None]:
    plan, (batch, heads, _) = _plan(scores, values, interpret), scores.queries[0].shape
    capacity, summed = scores.keys[0].shape[-1], value_parts(scores, values)
    programs = batch, heads // plan.heads

    def by_program(x: Array) -> Array:
        return pad_to(x.reshape(*programs, plan.heads, -1), 2, ROWS)

    def result(*shape: int) -> Any:
        return jax.ShapeDtypeStruct((*programs, *shape), jnp.float32)

    queries = jnp.concatenate([*map(mosaic_tiles.in_tile_order, scores.queries, scores.keys)], 2)
    sums = tuple(result(plan.splits, ROWS, TILE * tile_count(x)) for x in summed)
    running = OnlineSoftmax(result(plan.splits, ROWS), result(plan.splits, ROWS), sums)
    logits: Any = result(ROWS, pl.cdiv(capacity, TILE) * TILE) if keep_logits else ()
    parts = [*scores.keys, *(values or ())]
    staged = {stored(x).dtype for index, x in enumerate(parts) if index not in plan.streamed}
    raw = {x.name: plgpu.SMEM((STRIP + TILE, TILE), x) for x in staged}
    scratch = (
        mosaic_tiles.Scratch(mosaic.shared(), raw) if _needs_staging(parts, plan.streamed) else ()
    )
    running, logits = mosaic.call(
        functools.partial(_fold_slots, plan, len(scores.keys)),
        "decode_attention",
        {"row": batch, "split": plan.splits, "heads": programs[1]},
        (running, logits),
        (mosaic.shared(ROWS, queries.shape[2]), mosaic.shared(ROWS), scratch),
        interpret,
    )(
        lengths,
        by_program(queries),
        [*map(mosaic_tiles.prepared, parts)],
        *(() if x is None else (in_blocks(x),) for x in (scores.key_scale, scores.mask)),
    )
    sums = tuple(map(mosaic_tiles.in_channel_order, running.sums, summed))
    running = OnlineSoftmax(running.row_max[..., None], running.total[..., None], sums)
    merged = tile.merged(running, plan.heads, [x.shape[2] for x in summed])
    if not keep_logits:
        return merged, None
    logits = logits[:, :, : plan.heads].reshape(batch, heads, -1)
    return merged, mosaic_tiles.out_of_blocks(logits, capacity)


def _fold_slots(plan: GridPlan, key_count: int, place: tuple[Array, ...], *refs: Any) -> None:
    """Runs the online softmax over one split's blocks of slots: the body of the kernel."""
    lengths, queries_in, parts, key_scale, mask, (out, logits_out), scratch = refs
    (row, split, head_block), (queries, weights, scratch) = place, scratch
    layout = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=1)
    length, capacity = lengths[row], stored(parts[0]).shape[3]
    summed = range(key_count, len(parts)) or range(1)
    queries[...] = plgpu.load(queries_in.at[row, head_block], layout=layout, optimized=False)

    def group_of(ref: Any) -> Array:
        """Returns the group of the program's first head."""
        return lax.div(head_block * plan.heads, plan.total_heads // ref.shape[1])

    def over_groups(ref: Any, update: Callable[[Array, Any], Any], start: Any) -> Any:
        """Gives each head its row of update(its group, start)."""
        if (size := plan.total_heads // ref.shape[1]) >= plan.heads:
            return update(group_of(ref), start)

        def one(number: Array, so_far: Any) -> Any:
            head, _ = mosaic.indices((ROWS, TILE), layout)
            is_own = (head >= number * size) & (head < (number + 1) * size)
            updated = update(group_of(ref) + number, so_far)
            return jax.tree.map(functools.partial(jnp.where, is_own), updated, so_far)

        return lax.fori_loop(0, plan.heads // size, one, start)

    def fold(step: tuple[Array], *rest: Any) -> OnlineSoftmax:
        *buffers, running = rest
        number = split + step[0] * plan.splits
        block = SlotBlock(number, jnp.minimum(number * TILE, capacity - TILE), length)
        streamed = dict(zip(plan.streamed, buffers, strict=True))

        def tiles(index: int, group: Array) -> Any:
            return mosaic_tiles.tiles(parts[index], row, group, block, streamed.get(index), scratch)

        def per_slot(ref: Any, group: Array) -> Array:
            return mosaic.by_column(block.of(ref, row, group), ROWS, layout)

        def add_keys(index: int, group: Array, logits: Array) -> Array:
            for at, keys in enumerate(tiles(index, group), sum(map(tile_count, parts[:index]))):
                logits = _mma(logits, queries.at[:, pl.ds(at * TILE, TILE)], keys, plan)
            return logits

        def add_values(index: int, group: Array, sums: list[Array]) -> list[Array]:
            each = zip(sums, tiles(index, group), strict=True)
            return [_mma(x, weights, values.transpose((1, 0)), plan) for x, values in each]

        def hide(group: Array, logits: Array) -> Array:
            return jnp.where(per_slot(mask[0], group) != 0, logits, -jnp.inf)

        logits = mosaic.full((ROWS, TILE), 0, layout)
        for index in range(key_count):
            logits = over_groups(stored(parts[index]), functools.partial(add_keys, index), logits)
        if key_scale:
            logits = over_groups(key_scale[0], lambda g, x: x * per_slot(key_scale[0], g), logits)
        if mask:
            logits = over_groups(mask[0], hide, logits)
        logits = jnp.where(block.is_new(mosaic.indices((ROWS, TILE), layout)[1]), logits, -jnp.inf)
        if not isinstance(logits_out, tuple):
            mosaic.write(block.of(logits_out, row, head_block, slice(None)), logits)

        row_max = jnp.maximum(running.row_max, logits.max(axis=1))
        new_weights = jnp.exp2(LOG2_E * (logits - by_row(row_max)))
        rescale = jnp.exp2(LOG2_E * (running.row_max - row_max))
        mosaic.put(weights, new_weights)
        sums = tuple(
            over_groups(
                stored(parts[index]),
                functools.partial(add_values, index),
                [by_row(rescale) * x for x in earlier],
            )
            for index, earlier in zip(summed, running.sums, strict=True)
        )
        if streamed and (compute_capability() or (9, 0)) >= (9, 0):
            plgpu.commit_smem()  # the pipeline's TMA refills the buffers without a fence of its own
        return OnlineSoftmax(row_max, rescale * running.total + new_weights.sum(axis=1), sums)

    def spec(ref: Any) -> Any:
        return plgpu.BlockSpec(
            (ref.shape[2], TILE),
            lambda step: (0, split + step * plan.splits),
            transforms=mosaic.swizzled(ref.dtype),
            oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        )

    row_max, total = (mosaic.full((ROWS,), x, layout.reduce(1)) for x in (MASKED, 0))
    zeros: Any = [[mosaic.full((ROWS, TILE), 0, layout)] * tile_count(parts[i]) for i in summed]
    start = OnlineSoftmax(row_max, total, tuple(zeros))
    steps = lax.div(lax.div(length + TILE - 1, TILE) - split + plan.splits - 1, plan.splits)
    sources = [stored(parts[index]) for index in plan.streamed]
    pipeline = plgpu.emit_pipeline(
        fold,
        grid=(steps,),
        in_specs=[*map(spec, sources)],
        max_concurrent_steps=plan.stages,
        init_carry=start,
    )
    found = pipeline(*(ref.at[row, group_of(ref)] for ref in sources))
    mosaic.write(out.row_max.at[row, head_block, split], found.row_max)
    mosaic.write(out.total.at[row, head_block, split], found.total)
    for ref, sums in zip(out.sums, found.sums, strict=True):
        for at, x in enumerate(sums):
            mosaic.write(ref.at[row, head_block, split, :, pl.ds(at * TILE, TILE)], x)


def _mma(total: Array, a: Any, b: Any, plan: GridPlan) -> Array:
    """Returns total + a @ b, for tiles in shared memory."""
    a = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(jnp.bfloat16, m_warps=1))
    b = plgpu.load(b, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16, m_warps=1))
    if plan.interpret:  # which has no rule for `mma`
        return total + jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32))
    return plgpu.mma(total, a, b)
