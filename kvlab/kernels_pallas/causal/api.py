"""`causal_attention`: checks its input, masks padding, and picks an implementation."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.backend import (
    Backend,
    Choice,
    Implementation,
    Operation,
    run_differentiable,
)
from kvlab.kernels_pallas.causal import cudnn
from kvlab.kernels_pallas.causal.context import attend_across_shards
from kvlab.kernels_pallas.causal.probe import CausalProbe
from kvlab.kernels_pallas.segments import renumber
from kvlab.parallel.sharding import on_shards, time_shards

if TYPE_CHECKING:
    from jaxtyping import Float, Int

OPERATION = Operation(
    "causal_attention",
    (
        Backend("splash", "tpu", "causal.tpu"),
        Backend("cudnn", "gpu", "causal.cudnn"),
        Backend("triton", "gpu", "causal.gpu"),
        Backend("xla", "xla", "causal.xla"),
        Backend("reference", "reference", "causal.reference"),
    ),
)


@jax.named_scope("causal_attention")
def causal_attention(
    q: Float[Array, "batch time head key"],
    k: Float[Array, "batch length group key"],
    v: Float[Array, "batch length group value"],
    *,
    scale: float | None = None,
    segment_ids: Int[Array, "batch length"] | None = None,
    implementation: Implementation | None = None,
    window: int | None = None,
    sink_logits: Float[Array, "*batch head"] | None = None,
) -> Float[Array, "batch time head value"]:
    """Computes causal softmax attention in memory that is linear in the sequence length.

    Args:
        q, k, v: The queries are the last `time` of the `length` tokens. Consecutive query
            heads share a KV head (a group).
        scale: Defaults to key ** -0.5.
        segment_ids: Packed documents. Segment 0 is padding: it outputs 0 and is never seen.
        implementation: None picks the best for the device. One that cannot run raises.
        window: A query sees only this many of the row's latest tokens, its own included. Padding
            counts among them. The work outside the window is skipped.
        sink_logits: One more logit in each head's softmax, which has no value and is not scaled.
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
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None, not {window}.")
    if sink_logits is not None and sink_logits.shape not in (q.shape[2:3], q.shape[::2]):
        raise ValueError(f"sink_logits must be [heads] or [batch, heads], not {sink_logits.shape}.")
    window = window if window and window < k.shape[1] else None
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    ids = jnp.ones(k.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    is_cut = q.shape[1] == k.shape[1] and time_shards(q.shape[1]) > 1
    may_be_packed, has_sinks = segment_ids is not None or is_cut, sink_logits is not None

    def choose(gradient: bool, q: Array, k: Array, v: Array, *_: Any) -> tuple[Choice, Choice]:
        probe = CausalProbe.like(q, k, v, window, has_sinks)
        pick = functools.partial(OPERATION.choose, implementation, probe=probe, gradient=gradient)
        # Only the values of the ids show whether rows are packed, so both cases get a back end.
        plain = packed = pick(q, k, v, False, has_sinks)
        if plain.backend.name == "cudnn" and may_be_packed:
            packed = pick(q, k, v, True)
        return plain, packed

    def run(q: Array, k: Array, v: Array, ids: Array, sinks: Array | None = None) -> Array:
        attend = functools.partial(_run, scale, window)
        return run_differentiable(choose, attend, q, k, v, ids, sinks)

    heads = "batch time heads" if is_cut else "batch . heads"
    inputs, axes = [q, k, v, ids], [heads, heads, heads, "batch"]
    if sink_logits is not None:
        inputs.append(jnp.broadcast_to(sink_logits, q.shape[::2]).astype(jnp.float32))
        axes.append("batch heads")
    attend = functools.partial(attend_across_shards, run, window) if is_cut else run
    return on_shards(attend, tuple(inputs), tuple(axes), heads)


@functools.partial(jax.jit, static_argnames=("scale", "window", "plain", "packed"))
def _run(
    scale: float,
    window: int | None,
    plain: Choice,
    packed: Choice,
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array,
    sinks: Array | None,
) -> Array:
    ids = renumber(segment_ids)
    dtype = jnp.result_type(q, k, v, float)

    def without_padding(x: Array) -> Array:
        return jnp.where(ids[:, -x.shape[1] :, None, None] != 0, x, 0).astype(dtype)

    def attend(choice: Choice) -> Array:
        inputs = map(without_padding, (q, k, v))
        return without_padding(choice.function("attend")(*inputs, ids, scale, window, sinks))

    if plain == packed:
        return attend(plain)
    branches = (functools.partial(attend, x) for x in (plain, packed))
    return lax.cond(cudnn.needs_no_mask(ids), *branches)
