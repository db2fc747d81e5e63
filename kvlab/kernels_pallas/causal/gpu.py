"""cuDNN's flash attention where it applies, and kvlab's where it does not."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.causal import flash


def attend(
    q: Array, k: Array, v: Array, segment_ids: Array, scale: float, interpret: bool
) -> Array:
    def blocks(q: Array, k: Array, v: Array) -> Array:
        return flash.attend(q, k, v, segment_ids, scale, interpret)

    width = q.shape[-1]
    shapes_fit = q.shape[1] == k.shape[1] > 1 and v.shape[-1] == width <= 128 and width % 8 == 0
    if q.dtype != jnp.bfloat16 or not shapes_fit:
        return blocks(q, k, v)
    cudnn = functools.partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=True,
        implementation="xla" if interpret else "cudnn",  # cuDNN has no interpreter
    )
    # cuDNN takes segments only as a time x time mask. Causality alone is enough when each row
    # is one document, padded on the right if at all.
    unpacked = jnp.all(segment_ids <= 1) & jnp.all(jnp.diff(segment_ids, axis=1) <= 0)
    return lax.cond(unpacked, cudnn, blocks, q, k, v)
