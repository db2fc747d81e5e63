"""A cached array stored as integer codes, with a scale for each group and slot.

No scale spans two slots, so eviction moves codes and scales together and never quantises again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.errors import KvlabError

if TYPE_CHECKING:
    from jaxtyping import Float, Int8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Stands for `scale * code + offset` wherever `decode_attention` takes a cached array.

    8-bit codes are signed. 4-bit codes run from 0 to 15, and byte c holds channel c in its low
    half and channel c + width / 2 in its high half, so that a token writes whole bytes.
    """

    codes: Int8[Array, "batch group byte slot"]
    scale: Float[Array, "batch group 1 slot"]
    offset: Float[Array, "batch group 1 slot"] | None = None
    bits: int = field(default=8, metadata={"static": True})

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
        low, high = jnp.split(_codes(x - offset, scale, 0, 15), 2, axis=2)
        packed = (low | (high << 4)).astype(jnp.int8)
        return cls(packed, scale.astype(jnp.bfloat16), offset.astype(jnp.bfloat16), bits)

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
        return jnp.concatenate([wide & 15, (wide >> 4) & 15], axis=-2)


Cached = Array | Quantized


def dequantized(x: Cached) -> Array:
    """Returns the float32 values of a quantised array, and any other array as it is."""
    if not isinstance(x, Quantized):
        return x
    values = x.unpacked().astype(jnp.float32) * x.scale.astype(jnp.float32)
    return values if x.offset is None else values + x.offset.astype(jnp.float32)


def _as_stored(x: Array) -> Array:
    # Codes must be found with the rounded scale. XLA would remove a cast to bf16 and back.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _codes(x: Array, scale: Array, lowest: int, highest: int) -> Array:
    steps = jnp.round(x / jnp.where(scale == 0, 1, scale))
    return jnp.clip(steps, lowest, highest).astype(jnp.int32)
