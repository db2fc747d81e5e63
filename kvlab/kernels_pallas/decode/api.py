"""`decode_attention`: its input checks, its choice of back end, its results and its probe."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.backend import Choice, Implementation, Operation
from kvlab.kernels_pallas.blocks import GpuBlocks
from kvlab.kernels_pallas.checks import Probe, largest_blocks, normal
from kvlab.kernels_pallas.decode import pool
from kvlab.kernels_pallas.decode.quantized import Cached, Quantized
from kvlab.kernels_pallas.decode.scores import (
    DotScores,
    RebuiltScores,
    Scores,
    Spans,
    Values,
    unchanged,
)
from kvlab.kernels_pallas.padding import round_up
from kvlab.parallel.sharding import on_shards

if TYPE_CHECKING:
    from jaxtyping import Int


OPERATION = Operation("decode_attention", __package__, ("pallas", "triton", "mosaic"))
_ROWS = 3  # of a probe: one nearly full, one that ends early, and one empty
BackendResult = tuple[tuple[Array, ...], Array | None, Array]


@jax.named_scope("decode_attention")
def decode_attention(
    scores: Scores,
    values: Sequence[Cached] | None,
    lengths: Int[Array, "batch *group"],
    *,
    spans: Spans | None = None,
    return_mass: bool = False,
    return_log_sum_exp: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Any, ...]:
    """Attends from one token per row to the first `lengths` slots of a compressed KV cache.

    It computes in the queries' dtype. A cached array may have another, or be `Quantized`.

    Args:
        scores: The queries and the cached parts that they score.
        values: The cached parts to average. None takes the first key part, which is then read
            only once, as MLA needs.
        lengths: Filled slots per row. The others may hold anything. An empty row gives zeros.
        spans: For a pool, in which each KV head has slots of its own. `lengths` are then by head
            too, and a mask and the attention weights cover each head's `longest`.
        return_mass: Whether to return each slot's float32 attention weight.
        return_log_sum_exp: Whether to return, as a third result, the float32 log-sum-exp of each
            head's logits, by which two attentions can be merged. It is -inf for an empty row.
        implementation: None picks the best for the device. One that cannot run raises.

    Returns:
        One [batch, head, width] output per value part, and the [batch, head, slot] attention
        weights or None. No result is differentiable.
    """
    if not isinstance(scores, Scores) or not isinstance(values, Iterable | None):
        raise KvlabError("Give DotScores or RebuiltScores, and a sequence of value parts or None.")
    values = None if values is None else tuple(values)
    OPERATION.require_arrays(*scores.queries, *scores.keys, *(values or ()), lengths)
    _check_shapes(scores, values, lengths, spans)
    scores = _with_regular_dtypes(scores)

    def run(scores: Scores, values: Values, lengths: Array, spans: Spans | None) -> BackendResult:
        if spans is not None:
            scores = pool.with_row_per_group(scores, len(spans.offsets))
        shapes = pool.unpooled_shapes(scores, values, spans)
        probe = DecodeProbe.like(*shapes, return_mass, spans)
        choice = OPERATION.choose(implementation, *shapes, spans is not None, probe=probe)
        found = _run(scores, values, lengths.ravel(), spans, return_mass, choice)
        return jax.tree.map(lambda x: x.reshape(len(lengths), -1, *x.shape[2:]), found)

    def by_head(x: Any) -> Any:
        return jax.tree.map(lambda _: "batch heads", x)

    row = "batch" if spans is None else "batch heads"
    axes = scores.map(by_head, by_head, lambda _: "heads"), by_head(values), row
    span_axes = jax.tree.map(lambda _: "heads", spans)
    attended = on_shards(run, (scores, values, lengths, spans), (*axes, span_axes), "batch heads")
    return attended if return_log_sum_exp else attended[:2]


@functools.partial(jax.jit, static_argnames=("return_mass", "choice"))
def _run(
    scores: Scores,
    values: Values,
    lengths: Array,
    spans: Spans | None,
    return_mass: bool,
    choice: Choice,
) -> BackendResult:
    capacity, dtype = spans.longest if spans else scores.keys[0].shape[-1], scores.queries[0].dtype
    lengths = jnp.clip(lengths, 0, capacity).astype(jnp.int32)
    if spans and choice.is_kernel:
        scores, values = pool.map_pooled(pool.as_floats, scores, values)
    mass = None
    if choice.backend == "reference":
        outputs, mass, log_sum_exp = choice.function("attend")(scores, values, lengths, spans)
    else:
        running, logits = choice.function("attend")(scores, values, lengths, spans, return_mass)
        total = running.denominator
        outputs = tuple(x / total for x in running.sums)
        log_sum_exp = (running.row_max + jnp.log(running.total))[..., 0]
        if logits is not None:
            filled = jnp.arange(capacity) < lengths[:, None, None]
            mass = jnp.where(filled, jnp.exp(logits - running.row_max) / total, 0.0)
    return tuple(x.astype(dtype) for x in outputs), mass if return_mass else None, log_sum_exp


def _with_regular_dtypes(scores: Scores) -> Scores:
    """Gives the queries one dtype, and the mask int32, which every kernel can load."""
    dtypes = [jnp.result_type(x) for x in scores.queries]
    if not all(jnp.issubdtype(x, jnp.floating) for x in dtypes):
        raise KvlabError(f"The queries must be floating point, not {[*map(str, dtypes)]}.")
    scores = scores.map(lambda x: x.astype(jnp.result_type(*dtypes)), unchanged, unchanged)
    return scores if scores.mask is None else replace(scores, mask=scores.mask.astype(jnp.int32))


def _check_shapes(scores: Scores, values: Values, lengths: Array, spans: Spans | None) -> None:
    if not scores.keys or not scores.queries or any(q.ndim != 3 for q in scores.queries):
        raise KvlabError("Give at least one key part, and queries shaped [batch, head, width].")
    batch, heads, _ = scores.queries[0].shape
    capacity = scores.keys[0].shape[-1]
    cached = list(values or ())
    (replace(scores, mask=None) if spans else scores).map(unchanged, cached.append, unchanged)
    for x in cached:
        shape = x.shape
        if len(shape) != 4 or 0 in shape or shape[::3] != (batch, capacity) or heads % shape[1]:
            raise KvlabError(
                f"A cached array must be [{batch}, groups, width, {capacity}], with groups "
                f"dividing the {heads} heads, but one is {shape}."
            )
        if isinstance(x, Quantized):
            _check_quantized(x)
    scored = scores.keys if isinstance(scores, DotScores) else (scores.shared,) * 2
    wanted = [(batch, heads, keys.shape[2]) for keys in scored]
    if (given := [q.shape for q in scores.queries]) != wanted:
        raise KvlabError(f"These keys need queries of shapes {wanted}, not {given}.")
    rows = (batch, *spans.offsets.shape) if spans else (batch,)
    if lengths.shape != rows:
        raise KvlabError(f"lengths must have shape {rows}, not {lengths.shape}.")
    if spans and not (
        isinstance(scores, DotScores)
        and heads % rows[1] == 0
        and all(rows[1] % x.shape[1] == 0 for x in cached)
        and 0 < spans.longest <= capacity
        and (scores.mask is None or scores.mask.shape == (*rows, 1, spans.longest))
    ):
        raise KvlabError(
            "A pool needs DotScores, shards that divide its KV heads, KV heads that divide the "
            "query heads, `longest` slots or more, and any mask as [batch, group, 1, longest]."
        )


def _check_quantized(x: Quantized) -> None:
    per_slot = (*x.shape[:2], 1, x.shape[3])
    shapes = {y.shape for y in (x.scale, x.offset) if y is not None}
    if x.codes.dtype != jnp.int8 or x.bits not in (3, 4, 8) or shapes != {per_slot}:
        raise KvlabError(
            f"A Quantized array has 3, 4 or 8 bits in int8 codes, and scales shaped {per_slot}, "
            f"not {x.bits} bits in {x.codes.dtype} and {shapes}. Make it with Quantized.of."
        )


class PartType(NamedTuple):
    """The type of a cached array, without its rows and slots."""

    groups: int
    width: int
    dtype: str  # of the scales, if it is quantised
    bits: int | None = None
    has_offset: bool = False
    is_symmetric: bool = False

    @classmethod
    def like(cls, x: Cached) -> "PartType":
        if isinstance(x, Quantized):
            kind = x.bits, x.offset is not None, x.is_symmetric
            return cls(x.shape[1], x.shape[2], x.scale.dtype.name, *kind)
        return cls(x.shape[1], x.shape[2], x.dtype.name)

    def random(self, random: np.random.Generator, slots: int) -> Any:
        if self.bits is None:
            return normal(random, (_ROWS, self.groups, self.width, slots), self.dtype)
        shape = (_ROWS, self.groups, self.width * self.bits // 8, slots)
        codes: Any = random.integers(-128, 128, shape, np.int8)
        scale = self._replace(width=1).positive(random, slots, 2.0 ** (1 - self.bits))
        offset = self._replace(width=1).positive(random, slots, -1) if self.has_offset else None
        return Quantized(codes, scale, offset, self.bits, self.is_symmetric)

    def positive(self, random: np.random.Generator, slots: int, mean: float = 1) -> Any:
        """Returns numbers between half of `mean` and one and a half times it."""
        shape = (_ROWS, self.groups, self.width, slots)
        return (mean * random.uniform(0.5, 1.5, shape)).astype(jnp.dtype(self.dtype))


@dataclass(frozen=True)
class DecodeProbe(Probe):
    operation = OPERATION.name

    heads: int
    slots: int
    keys: tuple[PartType, ...]
    values: tuple[PartType, ...] | None
    key_scale: PartType | None = None
    rebuilds_keys: bool = False
    has_gain: bool = False
    mask_groups: int | None = None
    returns_mass: bool = True
    pool_alignment: int | None = None  # if it reads a pool, of two KV heads

    @classmethod
    def like(
        cls, scores: Scores, values: Values, returns_mass: bool, spans: Spans | None = None
    ) -> "DecodeProbe":
        capacity, block = scores.keys[0].shape[-1], largest_blocks().decode_slots
        # A GPU loads an aligned cache in other ways than a ragged one.
        slots = (2 * block if capacity > block else 128) + (37 if capacity % 64 else 64)
        key_scale = getattr(scores, "key_scale", None)
        return cls(
            scores.queries[0].dtype.name,
            heads=scores.queries[0].shape[1],
            slots=slots,
            keys=tuple(map(PartType.like, scores.keys)),
            values=None if values is None else tuple(map(PartType.like, values)),
            key_scale=None if key_scale is None else PartType.like(key_scale),
            rebuilds_keys=isinstance(scores, RebuiltScores),
            has_gain=getattr(scores, "gain", None) is not None,
            mask_groups=None if scores.mask is None else scores.mask.shape[1],
            returns_mass=returns_mass,
            pool_alignment=spans.alignment if spans else None,
        )

    def inputs(self, random: np.random.Generator) -> tuple:
        lengths = np.array([self.slots - 3, self.slots // 3, 0], np.int32)

        def with_nan(x: np.ndarray) -> np.ndarray:  # which shows a read of even one unfilled slot
            filled = np.arange(self.slots) < lengths[:, None, None, None]
            return x if x.dtype == np.int8 else np.where(filled, x, x.dtype.type(np.nan))

        def cached(parts: Any) -> Any:  # those of a stored verdict are plain lists
            arrays = parts and tuple(PartType(*x).random(random, self.slots) for x in parts)
            return jax.tree.map(with_nan, arrays)

        def query(part: Any) -> Any:
            width = part.shape[2]
            return normal(random, (_ROWS, self.heads, width), self.dtype, width**-0.5)

        keys, mask = cached(self.keys), None
        if self.mask_groups is not None:
            mask = jnp.asarray(random.random((_ROWS, self.mask_groups, 1, self.slots)) < 0.5)
        if self.rebuilds_keys:
            (shared, residual), width = keys, keys[0].shape[2]
            _, groups, rank, _ = residual.shape
            scores: Scores = RebuiltScores(
                query(shared),
                query(shared),
                shared,
                residual,
                positions=jnp.asarray(random.integers(64, size=(_ROWS, 1, 1, self.slots)), "int32"),
                up=normal(random, (groups, width, rank), self.dtype, rank**-0.5),
                frequencies=jnp.asarray(random.random((1, width, 1), np.float32)),
                gain=1 + normal(random, (1, width, 1), "float32", 0.1) if self.has_gain else None,
                mask=mask,
            )
        else:
            scale: Any = self.key_scale and PartType(*self.key_scale).positive(random, self.slots)
            scores = DotScores(tuple(map(query, keys)), keys, scale, mask)
        inputs = scores, cached(self.values), lengths
        return (
            self._pooled(*inputs, self.pool_alignment) if self.pool_alignment else (*inputs, None)
        )

    def _pooled(self, scores: Any, values: Values, lengths: np.ndarray, alignment: int) -> tuple:
        """Adds a second KV head, with the rows in reverse, and lays it before the first."""
        stride = round_up(self.slots, alignment) + alignment

        def in_pool(x: np.ndarray) -> np.ndarray:
            gaps = [(0, 0)] * 3 + [(alignment, stride - self.slots - alignment)]
            filler = 0 if x.dtype == np.int8 else np.nan
            return np.concatenate(
                [np.pad(y, gaps, constant_values=filler) for y in (x[::-1], x)], 3
            )

        def doubled(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x, x[::-1]], axis=1)

        scores, values = pool.map_pooled(in_pool, scores, values)
        queries, mask = jax.tree.map(doubled, (scores.queries, scores.mask))
        offsets: Any = np.array([stride + alignment, alignment], np.int32)
        spans = Spans(offsets, self.slots, alignment)
        return replace(scores, queries=queries, mask=mask), values, doubled(lengths[:, None]), spans

    def call(self, backend: str | None, *inputs: Any) -> Any:
        attend = functools.partial(decode_attention, return_log_sum_exp=True)
        return attend(*inputs[:3], spans=inputs[3], return_mass=self.returns_mass)

    def blocks(self, table: Any) -> Any:
        if not isinstance(table, GpuBlocks):
            return table
        # As in a large cache, a row is split between programs, and each loops over several blocks.
        rows = _ROWS * (2 if self.pool_alignment else 1)
        programs = 2 * rows * max(self.heads // 16, *(PartType(*x).groups for x in self.keys))
        grids = {name: x for name, x in vars(table).items() if hasattr(x, "programs")}
        return replace(table, **{n: x._replace(programs=programs) for n, x in grids.items()})
