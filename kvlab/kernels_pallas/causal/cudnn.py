"""cuDNN's flash attention, for rows that each hold one document."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.causal.xla import Call
from kvlab.kernels_pallas.target import is_interpreting


def unsupported(q: Array, k: Array, v: Array, packed: bool, has_sinks: bool = False) -> str | None:
    if has_sinks:
        return "cuDNN has no sink logits"
    if packed:
        return "cuDNN cannot separate the documents of a packed row"
    if (dtype := jnp.result_type(q, k, v)) != jnp.bfloat16:
        return f"cuDNN takes bfloat16, not {dtype}"
    if not q.shape[1] == k.shape[1] > 1:
        return "cuDNN takes only whole rows of several tokens"
    if not (q.shape[-1] == v.shape[-1] <= 128 and q.shape[-1] % 8 == 0):
        return "cuDNN needs keys and values of one width, a multiple of 8 up to 128"
    try:  # JAX checks the installed cuDNN while it traces
        jax.eval_shape(_attention(is_interpreting()), q, k, v)
    except RuntimeError as error:
        return f"JAX refuses cuDNN ({str(error).rstrip('.')})"
    return None


def attend(call: Call, interpret: bool) -> Array:
    window = (call.window - 1, 0) if call.window else None
    return _attention(interpret)(*call[:3], scale=call.scale, local_window_size=window)


def _attention(interpret: bool) -> Callable[..., Array]:
    library: Any = "xla" if interpret else "cudnn"  # cuDNN has no interpreter
    return functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=library)
