"""Cache formats: how each cached entry is stored, and the interface for writing a new one.

A few channels of a key are far larger than the rest, and would set the step for all. An orthogonal
rotation spreads them out and changes no dot product (QuaRot, Ashkboos et al., arXiv 2404.00456).
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.configs.cache_dtypes import FORMATS, UNQUANTISED
from kvlab.errors import KvlabError, unknown
from kvlab.kernels_pallas.decode.quantized import Quantized, dequantized
from kvlab.kernels_pallas.padding import pad_to, round_up
from kvlab.kernels_pallas.products import einsum

# An "uncentred_key" is one whose mean would not shift every logit alike, so that it cannot be
# subtracted. An "unrotated_key" is used channel by channel, and needs 8 bits without a rotation.
Role = Literal["key", "value", "exact", "uncentred_key", "unrotated_key"]
Part = Float[Array, "batch group width slot"]

_MIN_WIDTH = 4  # with fewer channels, codes and scales would take more than 16 bits a channel
_MIN_COSINE = 0.2  # between random vectors and their decoded codes; signs alone give 0.8


class ExactPlaces(NamedTuple):
    """How many first and latest tokens a format keeps apart, and in how many bits."""

    sinks: int
    window: int
    bits: int


@dataclass(frozen=True)
class Format:
    """The base class of cache formats, which store one token's vector at a time.

    A subclass defines `encode` and `decode`. kvlab makes an instance for each entry that a layer
    caches, so both methods can depend on `self.role` and `self.width`.
    """

    role: Role  # "value", or a kind of "key"
    width: int  # the vector's width before it is widened
    dtype: str  # the dtype in which the layer computes the entry

    # Whether the first 4 and the latest 32 tokens stay in 16 bits, and keys are centred, as in
    # int4.
    keeps_exact_tokens: ClassVar[bool] = False
    exact_places: ClassVar[ExactPlaces] = ExactPlaces(sinks=4, window=32, bits=16)
    # Whether a policy's rating takes 16 bits, and kvlab's own policies store no token ids.
    is_lean: ClassVar[bool] = False

    def encode(self, x: Float[Array, " stored"]) -> Any:
        """Returns the arrays that store one float32 vector, as an array, a tuple or a dict."""
        raise NotImplementedError("it has no `encode` method")

    def decode(self, stored: Any) -> Float[Array, " stored"]:
        """Returns the vector that the result of `encode` stands for."""
        raise NotImplementedError("it has no `decode` method")

    @property
    def rotates(self) -> bool:
        """Whether vectors get an orthogonal rotation before `encode`, undone after `decode`."""
        return False

    @property
    def width_multiple(self) -> int:
        """Vectors are widened to a multiple of this, so that their codes fill whole bytes."""
        return 1

    @property
    def stored_width(self) -> int:
        return round_up(self.width, self.width_multiple)

    @property
    def is_centred(self) -> bool:
        """Whether the keys' mean, which is kept with the exact tokens, is subtracted first."""
        return self.keeps_exact_tokens and self.role == "key"

    @property
    def exact_dtype(self) -> Any:
        is_wide = jnp.issubdtype(self.dtype, jnp.floating) and jnp.dtype(self.dtype).itemsize > 2
        return jnp.bfloat16 if is_wide else self.dtype

    def rotate(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows stored"]:
        if self.rotates:
            return einsum("...w,ws->...s", x, self._rotation, jnp.float32)
        return x if self.width == self.stored_width else pad_to(x, x.ndim - 1, self.stored_width)

    def unrotate(self, x: Float[Array, "*rows stored"]) -> Float[Array, "*rows width"]:
        if self.rotates:
            return einsum("...s,ws->...w", x, self._rotation, jnp.float32)
        return x[..., : self.width]

    def encode_slots(self, x: Part) -> Any:
        """Encodes each slot by itself, into arrays of [batch, group, numbers, slot]."""

        def flat(vector: Array) -> tuple[Array, ...]:
            return tuple(map(jnp.ravel, jax.tree.leaves(self.encode(vector))))

        return _for_each_slot(flat)(x.astype(jnp.float32))

    def decode_slots(self, stored: Any) -> Part:
        like = jax.eval_shape(self.encode, jax.ShapeDtypeStruct((self.stored_width,), jnp.float32))
        shapes, structure = jax.tree.flatten(like)

        def vector(flat: tuple[Array, ...]) -> Array:
            arrays = (x.reshape(y.shape) for x, y in zip(flat, shapes, strict=True))
            return self.decode(jax.tree.unflatten(structure, arrays)).astype(jnp.float32)

        return _for_each_slot(vector)(stored)

    @property
    def _rotation(self) -> Array:
        return jnp.asarray(_orthogonal(self.stored_width)[: self.width])


_Kind = TypeVar("_Kind", bound=type[Format])


def register_format(name: str) -> Callable[[_Kind], _Kind]:
    """Returns a class decorator that makes a `Format` available as `--cache-dtype NAME`."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise KvlabError(
            "A format's name starts with a letter, and has only letters, digits, - and _, as in "
            f'@register_format("int2"), not {name!r}.'
        )

    def add(kind: _Kind) -> _Kind:
        if not (isinstance(kind, type) and issubclass(kind, Format)):
            raise KvlabError(f"The format {name} must be a subclass of kvlab.attention.Format.")
        is_redefined = name in FORMATS
        FORMATS.add(name, kind)
        if is_redefined:  # compiled programs know a format only by its name
            jax.clear_caches()
        return kind

    return add


class KernelFormat(Format):
    """A format whose stored arrays the decode kernels read as they are."""

    def decode_slots(self, stored: Any) -> Part:
        return dequantized(stored)


@register_format(UNQUANTISED)
class Unquantised(KernelFormat):
    """Keeps floats in 16 bits, and integers as they are."""


@register_format("int8")
class Int8(KernelFormat):
    """Stores rotated vectors as integer codes, with a scale for each token and head."""

    key_bits, value_bits = 8, 8

    @property
    def bits(self) -> int:
        if self.role == "unrotated_key":
            return 8
        return self.value_bits if self.role == "value" else self.key_bits

    @property
    def rotates(self) -> bool:
        return self.role != "unrotated_key"

    @property
    def width_multiple(self) -> int:
        return 8 // math.gcd(self.bits, 8)

    def encode_slots(self, x: Part) -> Quantized:
        return Quantized.of(x, self.bits)


@register_format("k8v4")
class K8V4(Int8):
    key_bits, value_bits = 8, 4


@register_format("int4")
class Int4(Int8):
    """Stores 4-bit codes with a scale and an offset.

    Its exact tokens cost the same at any length, so it is smaller than k8v4 only above about 320.
    """

    key_bits, value_bits = 4, 4
    keeps_exact_tokens = True


@register_format("lean4")
class Lean4(Int4):
    """Spends as few bytes as it can beside the codes, for caches that a policy keeps small."""

    exact_places = ExactPlaces(sinks=1, window=8, bits=8)
    is_lean = True

    def encode_slots(self, x: Part) -> Quantized:
        return Quantized.of(x, 8) if self.bits == 8 else Quantized.symmetric(x, self.bits)


@register_format("lean3")
class Lean3(Lean4):
    key_bits, value_bits = 4, 3  # keys of 3 bits lose more than their further slots gain


def formats_for(
    cache_dtype: str, entries: Mapping[str, Any], roles: Mapping[str, Role], variant: str
) -> dict[str, Format]:
    """Chooses a format for each of a variant's entries, or refuses a type that cannot serve it."""
    formats: dict[str, Format] = {}
    for name, x in entries.items():
        if (role := roles[name]) not in get_args(Role):
            raise KvlabError(f"In {variant}.role_of: {unknown('role', str(role), get_args(Role))}")
        width, dtype = x.shape[-1], jnp.dtype(x.dtype).name
        is_exact = role == "exact" or width < _MIN_WIDTH or not jnp.issubdtype(dtype, jnp.floating)
        kind: Any = Unquantised if is_exact else FORMATS[cache_dtype]
        formats[name] = _checked(kind, role, width, dtype)
    quantised = [x for x in formats.values() if not isinstance(x, Unquantised)]
    if cache_dtype != UNQUANTISED and not quantised:
        raise KvlabError(
            f"No cache dtype can serve {variant}: all that it caches is exact, or narrower than "
            f"{_MIN_WIDTH} channels. Leave out --cache-dtype."
        )
    if cache_dtype in ("k8v4", "lean3") and not any(x.role == "value" for x in quantised):
        raise KvlabError(
            f"{cache_dtype} cannot serve {variant}, which caches no values apart from its keys. "
            "Use --cache-dtype int8 or int4, or lean4 under a policy."
        )
    return formats


@functools.cache
def _checked(kind: type[Format], role: Role, width: int, dtype: str) -> Format:
    """Returns the format of one entry. A user's is first tried on random vectors."""
    try:
        form = kind(role, width, dtype)
        if not isinstance(form, KernelFormat):
            no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
            with jax.core.eval_context(), no_mesh:  # a cache may be made under jit
                _try_round_trip(form)
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise KvlabError(
            f"The format {kind.__name__} cannot store a {role} of {width} channels: {cause}. "
            "Its `encode` gets one vector and returns arrays, from which `decode` must restore "
            "it. `width_multiple` pads vectors that do not fill whole bytes."
        ) from error
    return form


def _try_round_trip(form: Format) -> None:
    x = np.random.default_rng(0).standard_normal((256, form.stored_width), np.float32)
    stored = jax.eval_shape(form.encode, x[0])
    if not (arrays := jax.tree.leaves(stored)) or not all(y.size for y in arrays):
        raise ValueError("`encode` returned nothing, or an empty array")
    if any(jax.dtypes.itemsize_bits(y.dtype) < 8 for y in arrays):
        raise ValueError("devices differ in how they store types under 8 bits, so pack into uint8")
    if (shape := getattr(jax.eval_shape(form.decode, stored), "shape", None)) != x[0].shape:
        raise ValueError(f"`decode` returned the shape {shape}, not {x[0].shape}")
    back = np.asarray(jax.jit(jax.vmap(lambda y: form.decode(form.encode(y))))(x), np.float32)
    if not np.vdot(x, back) > _MIN_COSINE * np.linalg.norm(x) * np.linalg.norm(back):
        raise ValueError("`decode(encode(x))` is NaN, or bears no likeness to x")


def _for_each_slot(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return jax.vmap(jax.vmap(jax.vmap(function, in_axes=1, out_axes=1)))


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
