"""A cached array stored as integer codes, with a scale for each group and slot.

No scale spans two slots, so eviction moves codes and scales together and never quantises again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.errors import KvlabError

if TYPE_CHECKING:
    from jaxtyping import Float, Int8

_PLANE_BITS = {4: (4,), 3: (2, 1)}
_CLIPPING = {4: (1, 0.94, 0.88, 0.82), 3: (1, 0.9, 0.8, 0.7)}  # shares of the largest magnitude


class Plane(NamedTuple):
    """Rows of bytes that hold some bits of every code. Channel c is in row c mod `rows`."""

    first: int
    rows: int
    bits: int
    shift: int  # of these bits within a code

    def field(self, byte: Array, place: Array | int) -> Array:
        """Returns its part of the code that has this place in an int32 byte."""
        return ((byte >> place * self.bits) & ((1 << self.bits) - 1)) << self.shift


def planes_of(bits: int, width: int) -> list[Plane]:
    sizes = _PLANE_BITS[bits]
    below = [sum(sizes[:n]) for n in range(len(sizes))]
    return [Plane(width * y // 8, width * x // 8, x, y) for x, y in zip(sizes, below, strict=True)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Stands for `scale * code + offset` wherever `decode_attention` takes a cached array.

    8-bit codes are signed. 4-bit codes run from 0 to 15, and byte c holds channel c in its low
    half and channel c + width / 2 in its high half, so that a token writes whole bytes. 3-bit codes
    lie likewise in two planes: their low two bits, and then their high one.

    A symmetric code n stands for the odd number 2 n + 1 - 2^bits, and needs no offset.
    """

    codes: Int8[Array, "batch group byte slot"]
    scale: Float[Array, "batch group 1 slot"]
    offset: Float[Array, "batch group 1 slot"] | None = None
    bits: int = field(default=8, metadata={"static": True})
    is_symmetric: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, x: Float[Array, "batch group width slot"], bits: int) -> Quantized:
        """Quantises to 8 bits by the largest magnitude, or to 4 between the extremes."""
        if bits not in (4, 8) or x.shape[2] * bits % 8:
            raise KvlabError(f"Give 8 bits, or 4 and an even width, not {bits} and {x.shape[2]}.")
        x = jnp.asarray(x, jnp.float32)
        if bits == 8:
            scale = _as_stored(jnp.abs(x).max(axis=2, keepdims=True) / 127)
            return cls(_codes(x, scale, -127, 127).astype(jnp.int8), scale.astype(jnp.bfloat16))
        offset = _as_stored(x.min(axis=2, keepdims=True))
        scale = _as_stored((x.max(axis=2, keepdims=True) - offset) / 15)
        packed = _packed(_codes(x - offset, scale, 0, 15), bits)
        return cls(packed, scale.astype(jnp.bfloat16), offset.astype(jnp.bfloat16), bits)

    @classmethod
    def symmetric(cls, x: Float[Array, "batch group width slot"], bits: int) -> Quantized:
        """Quantises to 3 or 4 bits around zero, with the best of a few amounts of clipping."""
        if bits not in _PLANE_BITS or x.shape[2] * bits % 8:
            raise KvlabError(
                f"Give 4 bits and an even width, or 3 and a multiple of 8, not {bits} and "
                f"{x.shape[2]}."
            )
        x, top = jnp.asarray(x, jnp.float32), (1 << bits) - 1
        peak = jnp.abs(x).max(axis=2, keepdims=True)
        unit = x / jnp.where(peak == 0, 1, peak)

        def odd_codes(clipping: Array) -> Array:
            return jnp.clip(2 * jnp.floor(unit * (top / 2 / clipping)) + 1, -top, top)

        clippings = jnp.array(_CLIPPING[bits])
        tried = odd_codes(clippings[:, None, None, None, None])
        products, squares = (jnp.sum(tried * y, axis=3, keepdims=True) for y in (unit, tried))
        best = jnp.argmax(products**2 / squares, axis=0)  # of least squared error
        scale = peak * jnp.take_along_axis(products / squares, best[None], axis=0)[0]
        codes = ((odd_codes(clippings[best]) + top) / 2).astype(jnp.int32)
        return cls(_packed(codes, bits), scale.astype(jnp.bfloat16), None, bits, True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for."""
        *leading, size, slots = self.codes.shape
        return (*leading, size * 8 // self.bits, slots)

    def unpacked(self) -> Array:
        """Returns the codes, one to a channel."""
        if self.bits == 8:
            return self.codes
        wide = self.codes.astype(jnp.int32)  # a TPU shifts only whole words

        def fields(plane: Plane) -> Array:
            rows = wide[..., plane.first : plane.first + plane.rows, :]
            return jnp.concatenate([plane.field(rows, n) for n in range(8 // plane.bits)], axis=-2)

        return self.joined([*map(fields, self.planes)])

    @property
    def planes(self) -> list[Plane]:
        return planes_of(self.bits, self.shape[-2])

    def joined(self, fields: list[Array]) -> Array:
        """Returns the numbers that `scale` multiplies, from each plane's `field`."""
        codes = sum(fields[1:], fields[0])
        return 2 * codes - ((1 << self.bits) - 1) if self.is_symmetric else codes


Cached = Array | Quantized


def dequantized(x: Cached) -> Array:
    """Returns the float32 values of a quantised array, and any other array as it is."""
    if not isinstance(x, Quantized):
        return x
    values = x.unpacked().astype(jnp.float32) * x.scale.astype(jnp.float32)
    return values if x.offset is None else values + x.offset.astype(jnp.float32)


def _packed(codes: Array, bits: int) -> Array:
    def bytes_of(plane: Plane) -> Array:
        fields = jnp.split((codes >> plane.shift) & ((1 << plane.bits) - 1), 8 // plane.bits, 2)
        return sum((x << n * plane.bits for n, x in enumerate(fields[1:], start=1)), fields[0])

    return jnp.concatenate([*map(bytes_of, planes_of(bits, codes.shape[2]))], 2).astype(jnp.int8)


def _as_stored(x: Array) -> Array:
    # Codes must be found with the rounded scale. XLA would remove a cast to bf16 and back.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _codes(x: Array, scale: Array, lowest: int, highest: int) -> Array:
    steps = jnp.round(x / jnp.where(scale == 0, 1, scale))
    return jnp.clip(steps, lowest, highest).astype(jnp.int32)
