"""FlashAttention-2 (Dao, arXiv 2307.08691) over packed documents, as Pallas Triton kernels.

In the forward pass a program takes one head's block of queries, and runs an online softmax over the
key blocks of its own documents. It saves each query's log-sum-exp (`normaliser`), from which the
backward pass recomputes the probabilities, in one kernel for dQ and one for dK and dV. A sink
logit only enlarges the normaliser, so it is added outside the kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvlab.kernels_pallas.blocks import Launch, gpu_blocks, shrunk
from kvlab.kernels_pallas.causal.xla import Call
from kvlab.kernels_pallas.online_softmax import LOG2_E, OnlineSoftmax
from kvlab.kernels_pallas.padding import pad_to, power_of_two, round_up
from kvlab.kernels_pallas.products import dot, dot_nt, iota


class Setting(NamedTuple):
    """The static parameters of the forward and backward kernels."""

    scale: float
    past: int  # keys before the first query
    window: int | None
    row_bytes: int
    interpret: bool

    @property
    def log2_scale(self) -> float:
        """The softmax scale times log2(e), so that the kernels can use exp2."""
        return self.scale * LOG2_E

    def first_key(self, of_document: Array, query: Array) -> Array:
        """Returns the first key that a query, or any later one, can see."""
        return jnp.maximum(of_document, query - self.window + 1) if self.window else of_document

    def is_near(self, age: Array) -> Array:
        """Returns whether a query sees a key that is this many tokens before it."""
        return (age >= 0) & (age < self.window) if self.window else age >= 0


def attend(call: Call, interpret: bool) -> Array:
    q, k, v, ids, sinks, scale, window = call
    time, value = q.shape[1], v.shape[3]
    row_bytes = power_of_two(max(q.shape[3], value)) * q.itemsize
    setting = Setting(scale, k.shape[1] - time, window, row_bytes, interpret)
    size = max(*_tokens(setting, backward=False), *_tokens(setting, backward=True))

    def padded(x: Array) -> Array:
        x = pad_to(x, 1, round_up(x.shape[1], size))
        return x if x.ndim == 2 else pad_to(x, 3, power_of_two(x.shape[3]))

    query_ids = padded(ids[:, -time:])
    query_ids = jnp.where(query_ids == 0, -1, query_ids)  # so that padding sees nothing
    out = _attend(setting, sinks, *map(padded, (q, k, v)), query_ids, padded(ids))
    return out[:, :time, :, :value]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(setting: Setting, sinks: Array | None, *inputs: Array) -> Array:
    return _forward(setting, sinks, *inputs)[0]


def _forward(setting: Setting, sinks: Array | None, *inputs: Array) -> tuple[Array, tuple]:
    q, k, v, query_ids, key_ids = inputs
    (batch, time, heads, _), (own, step) = q.shape, _tokens(setting, backward=False)

    def kernel(queries: Any, keys: Any, first: Any, *out: Any) -> None:
        (q, ids), (k, v, key_ids) = (ref[...] for ref in queries), keys
        start = _block(time // own) * own + setting.past

        def fold(index: Array, running: OnlineSoftmax) -> OnlineSoftmax:
            keys = pl.ds(index * step, step)
            visible = _visible(setting, start - index * step, ids, key_ids[keys])
            logits = jnp.where(visible, setting.log2_scale * dot_nt(q, k[keys], q.dtype), -jnp.inf)
            running, weights = running.with_logits(logits, exp=jnp.exp2)
            return running.with_values(dot(weights, v[keys], q.dtype))

        end = pl.cdiv(jnp.minimum(start + own, k.shape[0]), step)
        begin = setting.first_key(first[...], start) // step
        running = lax.fori_loop(begin, end, fold, OnlineSoftmax.empty((own,), v.shape[1:]))
        total = running.denominator
        out[0][...] = (running.sums[0] / total).astype(q.dtype)
        out[1][...] = jnp.sum(running.row_max + jnp.log2(total), axis=1)

    shapes = (
        jax.ShapeDtypeStruct((batch, time, heads, v.shape[3]), q.dtype),
        jax.ShapeDtypeStruct((batch, heads, time), jnp.float32),
    )
    first = _first_keys(query_ids, key_ids, own)
    run = _over_blocks(kernel, "flash_forward", gpu_blocks().causal, setting, shapes)
    out, normaliser = run((q, query_ids), (k, v, key_ids), first)
    if sinks is not None:
        whole = jnp.logaddexp2(normaliser, LOG2_E * sinks[..., None])
        out = (out * jnp.exp2(normaliser - whole).swapaxes(1, 2)[..., None]).astype(out.dtype)
        normaliser = whole
    return out, (sinks, *inputs, out, normaliser)


def _backward(setting: Setting, saved: tuple, d_out: Array) -> tuple[Any, ...]:
    sinks, q, k, v, query_ids, key_ids, out, normaliser = saved
    # The paper's D = rowsum(dO * O), which the softmax's gradient subtracts.
    mean = jnp.sum(out.astype(jnp.float32) * d_out, axis=3).swapaxes(1, 2)
    queries, keys = (q, d_out, normaliser, mean, query_ids), (k, v, key_ids)
    dk, dv = (
        x.reshape(*k.shape[:3], -1, x.shape[3]).sum(axis=3, dtype=jnp.float32).astype(k.dtype)
        for x in _key_gradients(setting, queries, keys)
    )
    d_sinks = None
    if sinks is not None:
        d_sinks = -jnp.sum(jnp.exp2(LOG2_E * sinks[..., None] - normaliser) * mean, axis=2)
    return d_sinks, _query_gradient(setting, queries, keys), dk, dv, None, None


_attend.defvjp(_forward, _backward)


def _query_gradient(setting: Setting, queries: tuple[Array, ...], keys: tuple[Array, ...]) -> Array:
    own, step = _tokens(setting, backward=True)
    time = queries[0].shape[1]

    def kernel(queries: Any, keys: Any, first: Any, dq: Any) -> None:
        q, d_out, normaliser, mean, ids = (ref[...] for ref in queries)
        start = _block(time // own) * own + setting.past

        def add(index: Array, total: Array) -> Array:
            k, v, key_ids = (ref[pl.ds(index * step, step)] for ref in keys)
            weights = jnp.exp2(setting.log2_scale * dot_nt(q, k, q.dtype) - normaliser[:, None])
            weights = jnp.where(_visible(setting, start - index * step, ids, key_ids), weights, 0.0)
            return total + dot(weights * (dot_nt(d_out, v, q.dtype) - mean[:, None]), k, q.dtype)

        end = pl.cdiv(jnp.minimum(start + own, keys[0].shape[0]), step)
        begin = setting.first_key(first[...], start) // step
        total = lax.fori_loop(begin, end, add, jnp.zeros(q.shape, jnp.float32))
        dq[...] = (setting.scale * total).astype(q.dtype)

    dq = [jax.ShapeDtypeStruct(queries[0].shape, queries[0].dtype)]
    run = _over_blocks(kernel, "flash_query_gradient", gpu_blocks().causal_backward, setting, dq)
    return run(queries, keys, _first_keys(queries[-1], keys[-1], own))[0]


def _key_gradients(
    setting: Setting, queries: tuple[Array, ...], keys: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Returns dK and dV per query head. The caller sums the heads that share a KV head."""
    own, step = _tokens(setting, backward=True)
    (batch, _, heads, _), length = queries[0].shape, keys[0].shape[1]

    def kernel(keys: Any, queries: Any, end: Any, dk: Any, dv: Any) -> None:
        k, v, key_ids = (ref[...] for ref in keys)
        start = _block(length // own) * own - setting.past

        def add(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            q, d_out, normaliser, mean, ids = (ref[pl.ds(index * step, step)] for ref in queries)
            weights = jnp.exp2(setting.log2_scale * dot_nt(k, q, k.dtype) - normaliser[None])
            age = index * step - start + iota(weights.shape, 1) - iota(weights.shape, 0)
            weights = jnp.where(
                setting.is_near(age) & (key_ids[:, None] == ids[None]), weights, 0.0
            )
            d_logits = weights * (dot_nt(v, d_out, k.dtype) - mean[None])
            return totals[0] + dot(d_logits, q, k.dtype), totals[1] + dot(weights, d_out, k.dtype)

        zeros = (jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32))
        totals = lax.fori_loop(jnp.maximum(start, 0) // step, pl.cdiv(end[...], step), add, zeros)
        dk[...], dv[...] = (setting.scale * totals[0]).astype(k.dtype), totals[1].astype(k.dtype)

    last_document = keys[-1].reshape(batch, -1, own).max(axis=2)
    ends = _count_up_to(queries[-1], last_document)
    if setting.window:
        last_keys = jnp.arange(own - 1, length, own, dtype=jnp.int32) - setting.past
        ends = jnp.clip(last_keys + setting.window, 0, ends)
    shapes = [jax.ShapeDtypeStruct((batch, length, heads, x.shape[3]), x.dtype) for x in keys[:2]]
    run = _over_blocks(kernel, "flash_key_gradients", gpu_blocks().causal_backward, setting, shapes)
    return run(keys, queries, ends)


def _over_blocks(
    kernel: Callable[..., None], name: str, launch: Launch, setting: Setting, shapes: Sequence[Any]
) -> Callable[..., Any]:
    """Wraps kernel(own, whole, bound, *outputs), with a program for each block, head and row.

    A program gets its block of tokens of `own` and of the outputs, its whole row of `whole`, and
    its loop bound. Arrays are [batch, time], [batch, head, time] or [batch, time, head, width].
    """
    batch, time, heads, _ = shapes[0].shape

    def run(own: tuple[Array, ...], whole: tuple[Array, ...], bounds: Array) -> Any:
        blocks = bounds.shape[1]

        def spec(x: Any, is_whole: bool = False) -> pl.BlockSpec:
            def place(block: Array, head: Array, row: Array) -> tuple[Array | int, ...]:
                index = 0 if is_whole else blocks - 1 - block
                if x.ndim == 4:
                    return row, index, head // (heads // x.shape[2]), 0
                return (row, head, index) if x.ndim == 3 else (row, index)

            size = x.shape[2 if x.ndim == 3 else 1] if is_whole else time // blocks
            if x.ndim == 4:
                return pl.BlockSpec((None, size, None, x.shape[3]), place)
            return pl.BlockSpec((*[None] * (x.ndim - 1), size), place)

        bound = pl.BlockSpec((None, None), lambda block, _, row: (row, blocks - 1 - block))
        return launch.of(
            kernel,
            name,
            interpret=setting.interpret,
            out_shape=tuple(shapes),
            grid=(blocks, heads, batch),
            in_specs=[tuple(map(spec, own)), tuple(spec(x, True) for x in whole), bound],
            out_specs=tuple(map(spec, shapes)),
        )(own, whole, bounds)

    return run


def _block(blocks: int) -> Array:
    """Returns this program's block index, reversed so that the longest query blocks start first."""
    return blocks - 1 - pl.program_id(0)


def _tokens(setting: Setting, backward: bool) -> list[int]:
    """Returns flash attention's two block sizes, in tokens, for the forward or backward kernels.

    The first is the block that one program (a GPU thread block) computes. The second is the block
    that it reads in each iteration of its inner loop.
    """
    sizes = gpu_blocks().causal_backward_tokens if backward else gpu_blocks().causal_tokens
    return [shrunk(size, setting.row_bytes) for size in sizes]


def _visible(setting: Setting, lead: Array, query_ids: Array, key_ids: Array) -> Array:
    """Returns a [query, key] tile's mask: causal, and within the window and one document.

    `lead` is the position of the tile's first query minus that of its first key.
    """
    shape = (len(query_ids), len(key_ids))
    is_near = setting.is_near(lead + iota(shape, 0) - iota(shape, 1))
    return is_near & (query_ids[:, None] == key_ids[None])


def _first_keys(query_ids: Array, key_ids: Array, size: int) -> Array:
    """Returns, for each query block, the index of the first key of its earliest document."""
    real = jnp.where(query_ids < 0, jnp.iinfo(jnp.int32).max, query_ids)
    return _count_up_to(key_ids, real.reshape(len(real), -1, size).min(axis=2) - 1)


def _count_up_to(ids: Array, documents: Array) -> Array:
    """Returns how many tokens precede the first document numbered above each of `documents`."""
    search = functools.partial(jnp.searchsorted, side="right", method="compare_all")
    return jax.vmap(search)(lax.cummax(ids, axis=1), documents).astype(jnp.int32)
