"""How each cached entry is stored under a cache dtype: its bits, rotation and centring.

A few channels of a key are far larger than the rest, and would set the step for all. An orthogonal
rotation spreads them out and changes no dot product (QuaRot, Ashkboos et al., arXiv 2404.00456).
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.errors import KvlabError, unknown
from kvlab.kernels_pallas.products import einsum

# An "uncentred_key" is one whose mean would not shift every logit alike, so that it cannot be
# subtracted. An "unrotated_key" is used channel by channel, and needs 8 bits without a rotation.
Role = Literal["key", "value", "exact", "uncentred_key", "unrotated_key"]

_BITS = {"int8": (8, 8), "k8v4": (8, 4), "int4": (4, 4)}  # of keys, and of values
_NARROWEST = 4  # channels; with fewer, codes and scales would take more than 16 bits a channel


@dataclass(frozen=True)
class Format:
    """The storage of one entry. Without `bits` it is kept exact, in 16 bits if it is a float."""

    width: int
    dtype: str  # that the layer computes it in
    bits: int | None = None
    is_rotated: bool = False
    is_centred: bool = False

    @property
    def stored_width(self) -> int:
        """The width after the rotation, which is even for 4-bit codes."""
        return self.width + (self.width % 2 if self.bits == 4 else 0)

    @property
    def exact_dtype(self) -> Any:
        is_wide = jnp.issubdtype(self.dtype, jnp.floating) and jnp.dtype(self.dtype).itemsize > 2
        return jnp.bfloat16 if is_wide else self.dtype

    def rotate(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows stored"]:
        return einsum("...w,ws->...s", x, self._rotation, jnp.float32) if self.is_rotated else x

    def unrotate(self, x: Float[Array, "*rows stored"]) -> Float[Array, "*rows width"]:
        return einsum("...s,ws->...w", x, self._rotation, jnp.float32) if self.is_rotated else x

    @property
    def _rotation(self) -> Array:
        return jnp.asarray(_orthogonal(self.stored_width)[: self.width])


def formats_for(
    cache_dtype: str, entries: Mapping[str, Any], roles: Mapping[str, Role], variant: str
) -> dict[str, Format]:
    """Chooses a format for each of a variant's entries, or refuses a type that cannot serve it."""
    formats = {}
    for name, x in entries.items():
        if (role := roles[name]) not in get_args(Role):
            raise KvlabError(f"In {variant}.role_of: {unknown('role', str(role), get_args(Role))}")
        width, dtype = x.shape[-1], jnp.dtype(x.dtype).name
        is_exact = role == "exact" or cache_dtype not in _BITS
        if is_exact or width < _NARROWEST or not jnp.issubdtype(dtype, jnp.floating):
            formats[name] = Format(width, dtype)
        elif role == "unrotated_key":
            formats[name] = Format(width, dtype, 8)
        else:
            bits = _BITS[cache_dtype][role == "value"]
            formats[name] = Format(width, dtype, bits, True, role == "key" and bits == 4)
    if cache_dtype in _BITS and not any(x.bits for x in formats.values()):
        raise KvlabError(
            f"No cache dtype can serve {variant}: all that it caches is exact, or narrower than "
            f"{_NARROWEST} channels. Leave out --cache-dtype."
        )
    if cache_dtype == "k8v4" and not any(x.bits == 4 for x in formats.values()):
        raise KvlabError(
            f"k8v4 cannot serve {variant}, which caches no values apart from its keys. Use "
            "--cache-dtype int8 or int4."
        )
    return formats


@functools.cache
def _orthogonal(width: int) -> np.ndarray:
    """Returns Hadamard's matrix if the width is a power of two, and otherwise Hartley's.

    Both have entries of about equal size. Fixed random signs keep them from gathering a regular
    vector, such as a constant one, into one channel.
    """
    row, column = np.indices((width, width))
    if width & (width - 1):
        angle = 2 * np.pi * (row * column % width) / width
        matrix = np.cos(angle) + np.sin(angle)
    else:
        smallest = np.array([[1, 1], [1, -1]])
        matrix = functools.reduce(np.kron, [smallest] * (width.bit_length() - 1))
    signs = np.random.RandomState(0).choice([-1, 1], (width, 1))  # a stream that never changes
    return (signs * matrix / np.sqrt(width)).astype(np.float32)
