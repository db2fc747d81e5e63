"""Reference causal attention with the full logit matrix, which is also fastest on short rows."""

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.online_softmax import MASKED
from kvlab.kernels_pallas.products import einsum


def visible(query_index: Array, key_index: Array, query_ids: Array, key_ids: Array) -> Array:
    """Returns the causal and document mask, for logits [batch, group, head, query, key]."""
    together = query_ids[:, :, None] == key_ids[:, None, :]
    return (together & (query_index[:, None] >= key_index))[:, None, None]


def attend(q: Array, k: Array, v: Array, segment_ids: Array, scale: float) -> Array:
    batch, time, heads, width = q.shape
    past = k.shape[1] - time
    index = jnp.arange(past + time)
    grouped = q.reshape(batch, time, k.shape[2], -1, width)
    logits = scale * einsum("btghw,bsgw->bghts", grouped, k, q.dtype)
    mask = visible(index[past:], index, segment_ids[:, past:], segment_ids)
    weights = jax.nn.softmax(jnp.where(mask, logits, MASKED))
    return einsum("bghts,bsgw->btghw", weights, v, v.dtype).reshape(batch, time, heads, -1)
