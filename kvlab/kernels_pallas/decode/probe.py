"""The small call on which a decode attention kernel is checked at first use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.kernels_pallas.blocks import GpuBlocks
from kvlab.kernels_pallas.decode.quantized import Cached, Quantized
from kvlab.kernels_pallas.decode.scores import DotScores, Mask, RebuiltScores, Scores, Values
from kvlab.kernels_pallas.probe import Probe, largest_blocks, normal

_ROWS = 3  # one nearly full, one that ends early, and one empty


class Part(NamedTuple):
    """The type of a cached array, without its rows and slots."""

    groups: int
    width: int
    dtype: str  # of the scales, if it is quantised
    bits: int | None = None
    has_offset: bool = False

    @classmethod
    def like(cls, x: Cached) -> "Part":
        if isinstance(x, Quantized):
            return cls(x.shape[1], x.shape[2], x.scale.dtype.name, x.bits, x.offset is not None)
        return cls(x.shape[1], x.shape[2], x.dtype.name)

    def random(self, random: np.random.Generator, slots: int) -> Any:
        if self.bits is None:
            return normal(random, (_ROWS, self.groups, self.width, slots), self.dtype)
        shape = (_ROWS, self.groups, self.width * self.bits // 8, slots)
        codes: Any = random.integers(-128, 128, shape, np.int8)
        scale = self._replace(width=1).positive(random, slots, 2.0 ** (1 - self.bits))
        offset = self._replace(width=1).positive(random, slots, -1) if self.has_offset else None
        return Quantized(codes, scale, offset, self.bits)

    def positive(self, random: np.random.Generator, slots: int, mean: float = 1) -> Any:
        """Returns numbers between half of `mean` and one and a half times it."""
        shape = (_ROWS, self.groups, self.width, slots)
        return (mean * random.uniform(0.5, 1.5, shape)).astype(jnp.dtype(self.dtype))


@dataclass(frozen=True)
class DecodeProbe(Probe):
    operation = "decode_attention"

    heads: int
    slots: int
    keys: tuple[Part, ...]
    values: tuple[Part, ...] | None
    key_scale: Part | None
    rebuilds_keys: bool
    has_gain: bool
    mask_groups: int | None
    returns_mass: bool

    @classmethod
    def like(cls, scores: Scores, values: Values, returns_mass: bool) -> "DecodeProbe":
        capacity, block = scores.keys[0].shape[-1], largest_blocks().decode_slots
        # A GPU loads an aligned cache in other ways than a ragged one.
        slots = (2 * block if capacity > block else 128) + (37 if capacity % 64 else 64)
        key_scale = getattr(scores, "key_scale", None)
        return cls(
            scores.queries[0].dtype.name,
            heads=scores.queries[0].shape[1],
            slots=slots,
            keys=tuple(map(Part.like, scores.keys)),
            values=None if values is None else tuple(map(Part.like, values)),
            key_scale=None if key_scale is None else Part.like(key_scale),
            rebuilds_keys=isinstance(scores, RebuiltScores),
            has_gain=getattr(scores, "gain", None) is not None,
            mask_groups=None if scores.mask is None else scores.mask.slots.shape[1],
            returns_mass=returns_mass,
        )

    def inputs(self, random: np.random.Generator) -> tuple:
        lengths = np.array([self.slots - 3, self.slots // 3, 0], np.int32)

        def with_nan(x: np.ndarray) -> np.ndarray:  # which shows a read of even one unfilled slot
            filled = np.arange(self.slots) < lengths[:, None, None, None]
            return x if x.dtype == np.int8 else np.where(filled, x, x.dtype.type(np.nan))

        def cached(parts: Any) -> Any:  # those of a stored verdict are plain lists
            arrays = parts and tuple(Part(*x).random(random, self.slots) for x in parts)
            return jax.tree.map(with_nan, arrays)

        def query(part: Any) -> Any:
            width = part.shape[2]
            return normal(random, (_ROWS, self.heads, width), self.dtype, width**-0.5)

        keys, mask = cached(self.keys), self._mask(random)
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
            scale: Any = self.key_scale and Part(*self.key_scale).positive(random, self.slots)
            scores = DotScores(tuple(map(query, keys)), keys, scale, mask)
        return scores, cached(self.values), lengths

    def _mask(self, random: np.random.Generator) -> Mask | None:
        if self.mask_groups is None:
            return None
        heads: Any = random.integers(2, size=(_ROWS, self.heads, 1), dtype=np.int32)
        slots: Any = random.integers(-1, 2, (_ROWS, self.mask_groups, 1, self.slots), np.int32)
        return Mask(heads, slots)

    def call(self, function: Callable[..., Any], backend: str, *inputs: Any) -> Any:
        return function(*inputs, return_mass=self.returns_mass, return_log_sum_exp=True)

    def blocks(self, table: Any) -> Any:
        if not isinstance(table, GpuBlocks):
            return table
        # As in a large cache, a row is split between programs, and each loops over several blocks.
        programs = 2 * _ROWS * max(self.heads // 16, *(Part(*x).groups for x in self.keys))
        grids = {name: x for name, x in vars(table).items() if hasattr(x, "programs")}
        return replace(table, **{n: x._replace(programs=programs) for n, x in grids.items()})
