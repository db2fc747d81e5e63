"""Reads a pool of slots, in which each KV head's lie at an offset of its own: see `Spans`.

A back end sees each of a sequence's KV heads as a row of its own, with that head's queries, mask
and length. Only the pooled arrays still lead with the batch.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.decode.scores import Spans, Values
from kvlab.kernels_pallas.target import target_platform


def with_row_per_group(scores: Any, groups: int) -> Any:
    def split(x: Array) -> Array:
        return x.reshape(len(x) * groups, -1, *x.shape[2:])

    queries, mask = jax.tree.map(split, (scores.queries, scores.mask))
    return replace(scores, queries=queries, mask=mask)


def map_pooled(function: Any, scores: Any, values: Values) -> tuple[Any, Any]:
    """Maps a function over the arrays that are in the pool."""
    keys, key_scale, values = jax.tree.map(function, (scores.keys, scores.key_scale, values))
    return replace(scores, keys=keys, key_scale=key_scale), values


def place(row: Any, x: Any, spans: Spans) -> tuple[Any, Any]:
    """Returns a row's index on the first two axes of a pooled array: its sequence and shard."""
    groups = spans.offsets.shape[0]
    return lax.div(row, groups), lax.div(lax.rem(row, groups), groups // x.shape[1])


def slots_of(x: Array, spans: Spans, group: Any, start: Any, count: int) -> Array:
    """Returns some of one KV head's slots, in every sequence."""
    corner = (0, place(group, x, spans)[1], 0, spans.offsets[group] + start)
    return as_floats(slice_of(x, corner, (len(x), 1, x.shape[2], count)))


def as_floats(x: Array) -> Array:
    """Reads uint16 as the bits of bfloat16, which is how a CPU pools it."""
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def unpooled(x: Array, spans: Spans) -> Array:
    """Copies `longest` slots for each row out of the pool."""
    own = [slots_of(x, spans, group, 0, spans.longest) for group in range(len(spans.offsets))]
    return jnp.stack(own, axis=1).reshape(-1, *own[0].shape[1:])


def unpooled_shapes(scores: Any, values: Values, spans: Spans | None) -> tuple[Any, Any]:
    """Returns the shapes of the same call without a pool, from which a kernel picks its blocks."""
    if spans is None:
        return scores, values
    rows = scores.queries[0].shape[0]

    def shape(x: Array) -> Any:
        dtype = jnp.bfloat16 if x.dtype == jnp.uint16 else x.dtype
        return jax.ShapeDtypeStruct((rows, 1, x.shape[2], spans.longest), dtype)

    return map_pooled(shape, scores, values)


def slice_of(x: Array, corner: tuple, shape: tuple[int, ...]) -> Array:
    """Equals `lax.dynamic_slice`, for which a CPU would convert a whole bf16 array to float32."""
    if x.dtype != jnp.bfloat16 or target_platform() != "cpu":
        return lax.dynamic_slice(x, corner, shape)
    # The barrier keeps the reinterpretation inside a loop, where it is fused with the slice.
    x, corner = lax.optimization_barrier((x, corner))
    return lax.dynamic_slice(x.view(jnp.uint16), corner, shape).view(x.dtype)
