"""Test and benchmark cases for each kernel: random inputs, with FLOP and byte counts."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab import kernels_pallas as kernels
from kvlab.kernels_pallas.checks import relative_error, widened, with_gradients
from kvlab.kernels_pallas.decode.scores import Spans


@dataclass(frozen=True)
class Case:
    """One kernel call with random inputs, and the FLOPs and memory traffic for its roofline."""

    family: str
    inputs: Callable[[], tuple]
    run: Callable[..., Any]  # called as run(implementation, *inputs)
    flops: float
    skipped_bytes: int = 0  # input bytes that the kernel need not read

    def compiled(self, implementation: str | None) -> Callable[..., Any]:
        run = jax.jit(functools.partial(self.run, implementation))
        return run.lower(*jax.eval_shape(self.inputs)).compile()

    @property
    def bytes(self) -> int:
        """The minimum memory traffic: each input read once and each output written once."""
        inputs = jax.eval_shape(self.inputs)
        arrays = jax.tree.leaves(
            (inputs, jax.eval_shape(functools.partial(self.run, "xla"), *inputs))
        )
        return sum(x.size * x.dtype.itemsize for x in arrays) - self.skipped_bytes

    def with_backward(self) -> "Case":
        def run(implementation: str, *inputs: Array) -> Any:
            return with_gradients(functools.partial(self.run, implementation), *inputs)

        return replace(self, run=run, flops=3 * self.flops)


def prepare_check(case: Case, implementation: str | None) -> Callable[[], float]:
    """Traces a check under this thread's JAX contexts, and returns a function that runs it.

    Any thread may call that function, which compiles both sides and returns the relative error.
    """
    wide = widened(inputs := jax.jit(case.inputs)())
    tested = jax.jit(functools.partial(case.run, implementation)).lower(*inputs)
    reference = jax.jit(functools.partial(case.run, "reference")).lower(*wide)
    return lambda: relative_error(tested.compile()(*inputs), reference.compile()(*wide))


def _normal(seed: int, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> Array:
    # Sampling a flat array compiles several times faster.
    flat = jax.random.normal(jax.random.key(seed), (math.prod(shape),))
    return (scale * flat).astype(dtype).reshape(shape)


def delta_rule(
    batch: int,
    time: int,
    heads: int,
    per_channel: bool = True,
    dtype: str = "bfloat16",
    ragged: bool = False,
) -> Case:
    """Returns a gated delta rule case with heads of 128.

    Log decays go down to -5, which every kernel that the benchmarks compare with accepts.
    """
    shape = (batch, time, heads, 128)
    ids: Any = np.tile(np.arange(time) // 47 % 3, (batch, 1)) if ragged else None

    def inputs() -> tuple:
        q, k = (_normal(seed, shape, "float32") for seed in (0, 1))
        q, k = ((x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype) for x in (q, k))
        g = -5 * jax.nn.sigmoid(_normal(2, shape[: 3 + per_channel], "float32", 2) - 4)
        beta = jax.nn.sigmoid(_normal(3, shape[:3], "float32"))
        state = _normal(5, (batch, heads, 128, 128), "float32")
        return q, k, _normal(4, shape, dtype), g, beta, state

    def run(implementation: Any, *inputs: Array) -> Any:
        q, k, v, g, beta, state = inputs
        return kernels.gated_delta_rule(q, k, v, g, beta, None, state, ids, implementation)

    return Case("delta", inputs, run, 3 * 2 * math.prod(shape) * 128)


def decode(
    form: str,
    batch: int,
    slots: int,
    heads: int,
    size: int,
    mass: bool = False,
    dtype: str = "bfloat16",
    ragged: bool = False,
    bits: int | None = None,
    masked: bool = False,
) -> Case:
    """Returns a decode attention case. `size` is GQA's KV heads, MLA's latent or LRKV's rank.

    With `bits`, the cached arrays are quantised. With `masked`, a sixth of the slots are hidden.
    """
    parts = {"gqa": [(size, 128)], "mla": [(1, size), (1, 64)]}.get(form, [(1, 128), (heads, size)])

    def cached(seed: int, part: tuple[int, int]) -> Any:
        x = _normal(seed, (batch, *part, slots), dtype)
        return kernels.Quantized.of(x, bits) if bits else x

    def inputs() -> tuple:
        keys, values = (tuple(cached(seed + i, x) for i, x in enumerate(parts)) for seed in (0, 2))
        queries = tuple(_normal(4, (batch, heads, width), dtype, width**-0.5) for _, width in parts)
        scores: Any = kernels.DotScores(queries, keys)
        if form == "rebuilt":
            first, second = jnp.split(queries[0], 2, axis=-1)
            scores = kernels.RebuiltScores(
                queries[0],
                jnp.concatenate([second, -first], axis=-1),
                shared=keys[0],
                residual=keys[1],
                positions=jnp.broadcast_to(jnp.arange(slots), (batch, 1, 1, slots)),
                up=_normal(5, (heads, 128, size), dtype, size**-0.5),
                frequencies=jnp.tile(1e4 ** -jnp.linspace(0, 1, 64), 2)[None, :, None],
            )
        if masked:
            scores = replace(scores, mask=_normal(6, (batch, 1, 1, slots), dtype) > -1)
        lengths = jnp.linspace(0 if ragged else slots - 3, slots - 3, batch).round().astype(int)
        return scores, None if form == "mla" else values, lengths

    def run(implementation: Any, *inputs: Any) -> Any:
        return kernels.decode_attention(*inputs, return_mass=mass, implementation=implementation)

    per_head = 2 * sum(width for _, width in parts) + (128 * size if form == "rebuilt" else 0)
    return Case("decode", inputs, run, 2 * batch * slots * heads * per_head)


def pooled(
    batch: int, longest: int, heads: int, groups: int, bits: int | None, dtype: str = "bfloat16"
) -> Case:
    """Returns a decode attention case on one of 32 layers' budgets by head, in a pool of slots.

    The heads' capacities fall evenly from `longest`, and are multiples of 16.
    """
    capacities = np.linspace(longest // 16, 1, groups).astype(np.int32) * 16
    used, others = int(capacities.sum()), 31 * int(capacities.sum())

    def inputs() -> tuple:
        parts = (_normal(seed, (batch, 1, 128, others + used + longest), dtype) for seed in (0, 1))
        keys, values = (kernels.Quantized.of(x, bits) if bits else x for x in parts)
        scores = kernels.DotScores((_normal(2, (batch, heads, 128), dtype, 128**-0.5),), (keys,))
        offsets = jnp.asarray(others + np.cumsum(capacities) - capacities, jnp.int32)
        return scores, (values,), jnp.tile(capacities - 3, (batch, 1)), Spans(offsets, longest, 16)

    def run(implementation: Any, *inputs: Any) -> Any:
        return kernels.decode_attention(*inputs[:3], spans=inputs[3], implementation=implementation)

    slot_bytes = 2 * ({8: 130, 4: 68}[bits] if bits else 128 * jnp.dtype(dtype).itemsize)
    flops = 4 * 128 * batch * used * heads // groups
    return Case("decode", inputs, run, flops, batch * (others + longest) * slot_bytes)


def causal(
    batch: int,
    time: int,
    heads: int,
    documents: int,
    key: int = 128,
    dtype: str = "bfloat16",
    ragged: bool = False,
    window: int | None = None,
    has_sinks: bool = False,
) -> Case:
    """Returns a causal attention case with `documents` packed documents per row."""
    borders = np.sort(np.random.default_rng(0).integers(1, time, (batch, documents - 1)))
    lengths = np.diff(borders, prepend=0, append=time)

    def inputs() -> tuple:
        qkv = (_normal(i, (batch, time, heads, x), dtype) for i, x in enumerate((key, key, 128)))
        return *qkv, 1 + jnp.sum(jnp.arange(time)[:, None] >= borders[:, None], axis=2)

    def run(implementation: Any, q: Array, k: Array, v: Array, ids: Array) -> Array:
        if ragged:  # after a past, with one group, and with padding for the second document
            q, k, v, ids = q[:, 50:], k[:, :, :1], v[:, :, :1], jnp.where(ids == 2, 0, ids)
        sinks = 4 + q[:, 0, :, 0] if has_sinks else None  # so that their gradient shows in q's
        return kernels.causal_attention(
            q,
            k,
            v,
            segment_ids=ids,
            implementation=implementation,
            window=window,
            sink_logits=sinks,
        )

    pairs = lengths**2 - np.maximum(lengths - (window or time), 0) ** 2
    return Case("causal", inputs, run, float(heads * (key + 128) * np.sum(pairs)))


def grouped(rows: int, groups: int, width: int, outputs: int, dtype: str = "bfloat16") -> Case:
    """Returns a grouped matrix product case, with rows assigned to groups uniformly at random."""
    sizes = np.random.default_rng(0).multinomial(rows, np.full(groups, 1 / groups))

    def inputs() -> tuple:
        weights = _normal(1, (groups, width, outputs), dtype, width**-0.5)
        return _normal(0, (rows, width), dtype), weights, jnp.asarray(sizes)

    def run(implementation: Any, *inputs: Array) -> Array:
        return kernels.grouped_matmul(*inputs, implementation=implementation)

    unused = int(np.sum(sizes == 0)) * width * outputs * jnp.dtype(dtype).itemsize
    return Case("grouped", inputs, run, 2 * rows * width * outputs, unused)
