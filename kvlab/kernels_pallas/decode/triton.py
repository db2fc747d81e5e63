"""Split-KV decode attention (as in Flash-Decoding), as a Pallas Triton kernel.

One query per row gives too little parallelism, so each row's KV cache is split between programs. A
program runs an online softmax for one block of heads over every nth block of slots, so that
concurrent programs read neighbouring memory. `tile.merged` then combines the partial softmaxes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kvlab.kernels_pallas.blocks import Launch, gpu_blocks
from kvlab.kernels_pallas.decode import pool, tile
from kvlab.kernels_pallas.decode.quantized import Plane, Quantized
from kvlab.kernels_pallas.decode.scores import (
    DotScores,
    Scores,
    Spans,
    Values,
    unchanged,
    value_parts,
)
from kvlab.kernels_pallas.online_softmax import OnlineSoftmax
from kvlab.kernels_pallas.padding import pad_to, power_of_two
from kvlab.kernels_pallas.products import iota, store

_QUERY_BYTES = 1152  # the query size that the block table assumes: MLA's 576 values in bf16


class LaunchPlan(NamedTuple):
    """How the decode kernel divides heads and KV cache slots between programs."""

    heads: int  # in a program
    slots: int  # in a block
    splits: int
    launch: Launch
    capacity: int  # the most slots that a row has


def _plan(scores: Scores, values: Values) -> LaunchPlan | None:
    """Chooses the block sizes and number of KV splits, or returns None if no block fits.

    A program takes as many heads as share a cached array, within the limit of shared memory.
    """
    batch, heads, _ = scores.queries[0].shape
    table = gpu_blocks().decode_rebuilt
    if isinstance(scores, DotScores):
        table = gpu_blocks().decode_two_parts if scores.keys[1:] else gpu_blocks().decode_one_part
    cached = (*scores.keys, *(values or ()))
    sizes = [heads // x.shape[1] for x in cached]
    # Tiles reach the tensor cores in the queries' dtype, however narrow their codes are.
    itemsize = max(x.dtype.itemsize for x in jax.tree.leaves((scores.queries, cached)))

    def block_bytes(count: int, slots: int) -> int:
        tiles = sum(
            pl.cdiv(count, size) * power_of_two(x.shape[2]) * itemsize
            for x, size in zip(cached, sizes, strict=True)
        )
        if isinstance(scores, DotScores):
            return tiles * slots
        # The weights are held once, and the cache's tiles twice.
        return tiles * slots + pl.cdiv(count, sizes[1]) * _padded(scores.up[0]).nbytes // 2

    # A program's sums stay in registers, and its queries in shared memory.
    row_bytes = sum(power_of_two(q.shape[2]) * itemsize for q in scores.queries)
    limit = min(max(sizes), table.heads, max(table.heads * _QUERY_BYTES // row_bytes, 16))
    counts = tile.heads_together(heads, cached, limit)
    # A float32 operand is held as two TF32 terms.
    slots, max_bytes = table.slots, (table.kibibytes << 10) * 2 // itemsize
    count = next(
        n for n in counts if block_bytes(n, slots) <= max(max_bytes, block_bytes(1, slots))
    )
    while slots > 16 and block_bytes(count, slots) > max_bytes:
        slots //= 2
    if block_bytes(count, slots) > max_bytes:
        return None
    splits = max(table.programs // (batch * heads // count), 1)
    launch = Launch(table.warps, table.stages)
    capacity = cached[0].shape[-1]
    return LaunchPlan(count, slots, min(splits, pl.cdiv(capacity, slots)), launch, capacity)


def unsupported(scores: Scores, values: Values, is_pooled: bool = False) -> str | None:
    if _plan(scores, values) is None:
        return "one head's part of the cache is too wide for this card's shared memory"
    return None


def attend(
    scores: Scores,
    values: Values,
    lengths: Array,
    spans: Spans | None,
    keep_logits: bool,
    interpret: bool,
) -> tuple[OnlineSoftmax, Array | None]:
    batch, heads, _ = scores.queries[0].shape
    plan = _plan(*pool.unpooled_shapes(scores, values, spans))
    assert plan is not None
    widths = [part.shape[2] for part in value_parts(scores, values)]
    rows, head_blocks = power_of_two(plan.heads), heads // plan.heads
    key_scale = None
    if isinstance(scores, DotScores) and scores.key_scale is not None:
        key_scale = pool.unpooled(scores.key_scale, spans) if spans else scores.key_scale
        key_scale = jnp.repeat(key_scale, heads // key_scale.shape[1], axis=1)
        key_scale = key_scale.reshape(batch, head_blocks, plan.heads, plan.capacity)
        scores = replace(scores, key_scale=None)

    def place(program: Array) -> tuple[Array, Array, Array]:
        rest, head_block = divmod(program, head_blocks)
        row, split = divmod(rest, plan.splits)
        return row, head_block, split

    def spec(shape: tuple, index: Callable[..., tuple]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda program: index(*place(program)))

    def per_head_block(x: Any) -> pl.BlockSpec:
        return spec((None, None, *x.shape[2:]), lambda row, head_block, _: (row, head_block, 0, 0))

    def per_group(x: Any) -> Any:
        """Returns the BlockSpec for the KV groups that one block of heads uses."""
        if isinstance(x, Quantized):
            return jax.tree.map(per_group, x)
        groups, rest = x.shape[-3], x.shape[-2:]
        share, repeats = max(groups // head_blocks, 1), max(head_blocks // groups, 1)
        if x.ndim == 3:
            return spec((share, *rest), lambda _, head_block, __: (head_block // repeats, 0, 0))
        return spec(
            (None, share, *rest), lambda row, head_block, _: (row, head_block // repeats, 0, 0)
        )

    def in_pool(x: Array) -> pl.BlockSpec:
        assert spans is not None
        return spec((None, 1, *x.shape[2:]), lambda row, *_: (*pool.place(row, x, spans), 0, 0))

    def per_split(x: Array) -> pl.BlockSpec:
        return spec((None, None, None, *x.shape[3:]), lambda *program: (*program, 0, 0))

    def kernel(*refs: Any) -> None:
        _fold_slots(plan, place(pl.program_id(0))[2], *refs)

    def by_head_block(query: Array) -> Array:
        return _padded(query.reshape(batch, head_blocks, plan.heads, -1))

    scores = scores.map(by_head_block, unchanged, lambda x: pad_to(x, 1, power_of_two(x.shape[1])))
    if not isinstance(scores, DotScores):
        scores = replace(scores, up=_padded(scores.up))
    running = jax.eval_shape(
        lambda: OnlineSoftmax.empty(
            (batch, head_blocks, plan.splits, rows), [*map(power_of_two, widths)]
        )
    )
    logits: Any = jax.ShapeDtypeStruct((batch, head_blocks, plan.heads, plan.capacity), jnp.float32)
    logits = logits if keep_logits else None
    specs = scores.map(per_head_block, per_group, per_group), jax.tree.map(per_group, values)
    if spans is not None:
        key_specs, value_specs = pool.map_pooled(in_pool, scores, values)
        specs = replace(specs[0], keys=key_specs.keys), value_specs
    running, logits = plan.launch.of(
        kernel,
        "decode_attention",
        interpret=interpret,
        out_shape=(running, logits),
        grid=(batch * head_blocks * plan.splits,),
        in_specs=[
            spec((None,), lambda row, *_: (row,)),
            jax.tree.map(lambda x: spec((None,), lambda row, *_: (row % len(x),)), spans),
            *specs,
            jax.tree.map(per_head_block, key_scale),
        ],
        out_specs=(jax.tree.map(per_split, running), jax.tree.map(per_head_block, logits)),
    )(lengths, spans, scores, values, key_scale)
    logits = None if logits is None else logits.reshape(batch, heads, plan.capacity)
    return tile.merged(running, plan.heads, widths), logits


def _fold_slots(plan: LaunchPlan, split: Array, *refs: Any) -> None:
    """Runs the online softmax over one split's blocks of slots: the body of the kernel."""
    length, spans, scores, values, key_scale, running, logits = refs
    length, capacity, block = length[...], plan.capacity, plan.slots
    # The hint lets Triton load whole vectors from a pool.
    offset = pl.multiple_of(spans.offsets[...], spans.alignment) if spans else None
    rows = power_of_two(plan.heads)
    scores = scores.map(lambda ref: ref[...], unchanged, unchanged)
    # Not a constant: JAX 0.10's interpreter fails on a constant index, and 0.12 refuses a
    # constant slice that overhangs.
    zero = 0 * split

    def fold(index: Array, running: OnlineSoftmax, ragged: bool) -> OnlineSoftmax:
        # A mask that ends at any slot would make Triton load one value at a time. So only the
        # ragged block has one, which ends at the capacity, and is cleaned after it is loaded.
        slots, slot = pl.ds(index * block, block), index * block + iota((1, block), 1)

        def inside(count: int, size: int) -> Array | None:
            mask = iota((size, block), 0) < count
            return mask & (slot < capacity) if ragged else mask if count < size else None

        def load_rows(view: Any, count: int, size: int) -> Array:
            mask = inside(count, size)
            return pltriton.load(view, mask=mask, other=None if mask is None else 0)

        def load(ref: Any, size: int, *group: Array, first: Array | None = None) -> Array:
            at = slots if first is None else pl.ds(first + index * block, block)
            x = load_rows(ref.at[*group, pl.ds(zero, size), at], ref.shape[-2], size)
            return jnp.where(slot < length, x, 0) if ragged else x

        def load_codes(ref: Quantized, size: int, group: Array) -> Array:
            if ref.bits == 8:
                return load(ref.codes, size, group, first=offset)
            # Triton cannot concatenate, so each byte is loaded for each of its channels.
            channel, at = iota((size, 1), 0), slot if offset is None else offset + slot

            def fields(plane: Plane) -> Array:
                view = ref.codes.at[group, plane.first + channel % plane.rows, at]
                x = load_rows(view, ref.shape[1], size).astype(jnp.int32)
                return plane.field(x, lax.div(channel, plane.rows))

            return ref.joined([*map(fields, ref.planes)])

        def part(ref: Any) -> tile.Loader:
            is_per_slot = (
                not isinstance(ref, Quantized) and ref.dtype == jnp.int32
            )  # mask, positions
            size = 1 if is_per_slot else power_of_two(ref.shape[1])

            def load_group(group: Array | int) -> Array | Quantized:
                group += zero
                if not isinstance(ref, Quantized):
                    return load(ref, size, group, first=None if is_per_slot else offset)
                per_slot = jax.tree.map(
                    lambda x: load(x, 1, group, first=offset).astype(jnp.float32),
                    (ref.scale, ref.offset),
                )
                return Quantized(load_codes(ref, size, group), *per_slot)

            return tile.Loader.of(ref, load_group)

        tiles = scores.map(unchanged, part, unchanged)
        parts = value_parts(tiles, values and tuple(map(part, values)))
        if key_scale is not None:  # already a row for each head
            tiles = replace(tiles, key_scale=tile.Loader(1, 1, lambda _: load(key_scale, rows)))
        heads = tile.Heads(rows, plan.heads, unroll=True)
        running, found = tile.update(running, tiles, parts, slot < length, heads)
        if logits is not None:
            pltriton.store(
                logits.at[pl.ds(zero, rows), slots], found, mask=inside(plan.heads, rows)
            )
        return running

    whole = length // block
    result = OnlineSoftmax.empty((rows,), [ref.shape[1] for ref in running.sums])
    steps = pl.cdiv(whole - split, plan.splits)
    result = lax.fori_loop(0, steps, lambda i, x: fold(split + i * plan.splits, x, False), result)
    has_ragged = (whole % plan.splits == split) & (whole * block < length)
    result = lax.cond(has_ragged, lambda x: fold(whole, x, True), unchanged, result)
    store(running, result)


def _padded(x: Array) -> Array:
    """Pads the last two axes to powers of two, as Triton's tiles require."""
    return pad_to(pad_to(x, -2, power_of_two(x.shape[-2])), -1, power_of_two(x.shape[-1]))
