"""Causal attention on a TPU, through JAX's splash attention kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from kvlab.kernels_pallas.blocks import (
    LANES,
    TOO_WIDE,
    first_fitting,
    halvings,
    tiled_bytes,
    tpu_blocks,
)
from kvlab.kernels_pallas.causal.xla import Call
from kvlab.kernels_pallas.padding import pad_to, power_of_two, round_up
from kvlab.kernels_pallas.products import default_precision_for


def unsupported(q: Array, k: Array, v: Array, *_: bool) -> str | None:
    return None if _block_sizes(q, k, v) else TOO_WIDE


def _block_sizes(q: Array, k: Array, v: Array) -> tuple[int, int] | None:
    """Returns the tokens in a block, and the keys in each of its products, or None if none fit."""
    time, table, itemsize = q.shape[1], tpu_blocks(), jnp.result_type(q, k, v, float).itemsize
    inner = min(table.causal_tokens, power_of_two(time, at_least=LANES))
    sizes = [(2 * inner, inner)] * (time >= table.causal_long_row)
    sizes += [(size, size) for size in halvings(inner)]
    return first_fitting(sizes, lambda x: _vmem_bytes(*x, q.shape[3], v.shape[3], itemsize))


def _vmem_bytes(block: int, inner: int, key: int, value: int, itemsize: int) -> int:
    """Bounds splash's three kernels. The largest finds the keys' and values' gradients."""
    keys_and_values = tiled_bytes(block, key) + tiled_bytes(block, value)  # in float32
    # q and d_out, k and v, and their gradients; two float32 sums; ids and statistics in 128 lanes.
    buffers = 3 * keys_and_values * itemsize // 4 + keys_and_values + 4 * tiled_bytes(block, LANES)
    # Logits, weights, their gradients and masks; and the operands and results of a product.
    live = 6 * tiled_bytes(block, inner) + 2 * keys_and_values
    return 2 * buffers + live  # the pipeline holds two of each buffer


def attend(call: Call, interpret: bool) -> Array:
    kernel = functools.partial(_splash, call.scale, call.window, interpret)
    return _at_input_precision(kernel, call.q, call.k, call.v, call.sinks, call.segment_ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _at_input_precision(kernel: Callable[..., Array], q: Array, *inputs: Any) -> Array:
    """Keeps splash from rounding float32 to bf16: its products take JAX's default precision.

    Its backward kernels are traced later, outside any context that is set here, so the backward
    pass sets the precision again.
    """
    with default_precision_for(q.dtype):
        return kernel(q, *inputs)


def _forward(kernel: Callable[..., Array], q: Array, *inputs: Any) -> tuple[Array, Any]:
    with default_precision_for(q.dtype):
        return jax.vjp(kernel, q, *inputs)


def _backward(_: Callable[..., Array], pull_back: Any, d_out: Array) -> tuple[Array | None, ...]:
    with default_precision_for(d_out.dtype):
        return *pull_back(d_out)[:4], None


_at_input_precision.defvjp(_forward, _backward)


def _splash(scale: float, window: int | None, interpret: bool, *inputs: Any) -> Array:
    q, k, v, sinks, segment_ids = inputs
    (_, time, heads, _), table, sizes = q.shape, tpu_blocks(), _block_sizes(q, k, v)
    assert sizes is not None
    (block, inner), past = sizes, k.shape[1] - time
    queries = round_up(time, block)
    keys = round_up(past + queries, block)

    def heads_first(x: Array, length: int) -> Array:
        return pad_to(x, 1, length).swapaxes(1, 2)

    q = heads_first((scale * q.astype(jnp.float32)).astype(q.dtype), queries)
    # Padding is segment 0 and sees itself, so no row of the softmax is empty.
    k, v, ids = heads_first(k, keys), heads_first(v, keys), pad_to(segment_ids, 1, keys)
    # A call's table of blocks must fit the scalar memory, so a very long row takes several.
    span, outs = max(table.causal_table // (keys // inner), 1) * block, []
    for first in range(0, queries, span):
        end = min(first + span, queries)
        start = max(past + first - window + 1, 0) // block * block if window else 0
        seen = slice(start, round_up(past + end, block))
        mask = BandMask((end - first, seen.stop - start), window, past + first - start)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(block, block, inner, block, block, inner, block, inner),
            interpret=interpret,
        )
        documents = splash.SegmentIds(ids[:, past + first : past + end], ids[:, seen])
        inputs = q[:, :, first:end], k[:, :, seen], v[:, :, seen], documents
        outs.append(jax.vmap(kernel)(*inputs, sinks=sinks))
    return jnp.concatenate(outs, axis=2).swapaxes(1, 2)[:, :time]


class BandMask(splash.LocalMask):
    """A causal mask, with a window or without, whose table of blocks is quick to build.

    Splash asks only whether each block is empty, full or neither, since the kernel computes the
    mask itself. So a block is answered by one entry for each of its diagonals.
    """

    def __init__(self, shape: tuple[int, int], window: int | None, offset: int) -> None:
        super().__init__(shape, (window - 1 if window else None, 0), offset)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (range(size)[x] for size, x in zip(self.shape, index, strict=True))
        keys = np.arange(columns[0] - len(rows) + 1, columns[-1] + 1)
        return self.mask_function(np.array([[rows[0]]]), keys[None])
