"""`causal_attention`: checks its input, masks padding, and picks an implementation."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.backend import Backend, Implementation, choose
from kvlab.kernels_pallas.causal import reference, xla
from kvlab.kernels_pallas.segments import renumber
from kvlab.sharding import on_shards

if TYPE_CHECKING:
    from jaxtyping import Float, Int


def causal_attention(
    q: Float[Array, "batch time head key"],
    k: Float[Array, "batch length group key"],
    v: Float[Array, "batch length group value"],
    *,
    scale: float | None = None,
    segment_ids: Int[Array, "batch length"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "batch time head value"]:
    """Causal softmax attention whose memory is linear in the length.

    Args:
        q, k, v: The queries are the last `time` of the `length` tokens. Consecutive heads
            share a group.
        scale: Defaults to key ** -0.5.
        segment_ids: Packed documents. Segment 0 is padding: it outputs 0 and is never seen.
        implementation: None picks the best for the device. One that cannot run raises.
    """
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and q.shape[::3] == k.shape[::3]
        and 0 < q.shape[1] <= k.shape[1]
        and q.shape[2] % k.shape[2] == 0
    ):
        raise ValueError(
            "Expected q [batch, time, heads, key], k [batch, length, groups, key] and v [batch, "
            "length, groups, value], with time <= length and groups dividing heads; "
            f"got {q.shape}, {k.shape} and {v.shape}."
        )
    if segment_ids is not None and segment_ids.shape != k.shape[:2]:
        raise ValueError(f"segment_ids must have shape {k.shape[:2]}, not {segment_ids.shape}.")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    ids = jnp.ones(k.shape[:2], jnp.int32) if segment_ids is None else segment_ids

    def run(q: Array, k: Array, v: Array, ids: Array) -> Array:
        return _run(q, k, v, ids, scale, choose(implementation))

    heads = "batch . heads"
    return on_shards(run, (q, k, v, ids), (heads, heads, heads, "batch"), heads)


@functools.partial(jax.jit, static_argnames=("scale", "backend"))
def _run(q: Array, k: Array, v: Array, segment_ids: Array, scale: float, backend: Backend) -> Array:
    ids = renumber(segment_ids)
    dtype = jnp.result_type(q, k, v, float)

    def without_padding(x: Array) -> Array:
        return jnp.where(ids[:, -x.shape[1] :, None, None] != 0, x, 0).astype(dtype)

    inputs = (without_padding(q), without_padding(k), without_padding(v), ids, scale)
    if backend.name == "tpu":
        from kvlab.kernels_pallas.causal import tpu

        out = tpu.attend(*inputs, backend.interpret)
    elif backend.name == "gpu":
        from kvlab.kernels_pallas.causal import gpu

        out = gpu.attend(*inputs, backend.interpret)
    else:
        out = (reference if backend.name == "reference" else xla).attend(*inputs)
    return without_padding(out)
