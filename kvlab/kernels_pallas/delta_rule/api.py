"""`gated_delta_rule`: checks its input, masks padding, and picks an implementation."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from kvlab.kernels_pallas.backend import (
    Backend,
    Choice,
    Implementation,
    Operation,
    run_differentiable,
)
from kvlab.kernels_pallas.delta_rule.context import run_across_shards
from kvlab.kernels_pallas.delta_rule.probe import DeltaRuleProbe
from kvlab.kernels_pallas.segments import document_index
from kvlab.parallel.sharding import on_shards, time_shards

if TYPE_CHECKING:
    from jaxtyping import Float, Int

OPERATION = Operation(
    "gated_delta_rule",
    (
        Backend("pallas", "tpu", "delta_rule.tpu"),
        Backend("triton", "gpu", "delta_rule.gpu"),
        Backend("mosaic", "gpu", "delta_rule.hopper.run"),
        Backend("xla", "xla", "delta_rule.spans"),
        Backend("reference", "reference", "delta_rule.reference"),
    ),
)


@jax.named_scope("gated_delta_rule")
def gated_delta_rule(
    q: Float[Array, "batch time head key"],
    k: Float[Array, "batch time head key"],
    v: Float[Array, "batch time head value"],
    g: Float[Array, "batch time head *key"],
    beta: Float[Array, "batch time head"],
    scale: float | None = None,
    initial_state: Float[Array, "batch head key value"] | None = None,
    segment_ids: Int[Array, "batch time"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch time head value"], Float[Array, "batch head key value"]]:
    """Runs the gated delta rule, and returns its outputs and final float32 state.

    Per head and token:

        S = exp(g) S;    S += beta k (v - S^T k)^T;    out = scale S^T q

    Args:
        q, k, v: Queries, keys and values. The caller applies any L2 normalisation.
        g: The log decay, at most 0. Shaped like `k` for KDA, or like `beta` for GDN.
        beta: The strength of each write.
        scale: Defaults to key ** -0.5.
        initial_state: Feeds each row's first segment. The result is its last segment's state.
        segment_ids: Packed documents. Segment 0 is padding: it outputs 0 and changes nothing.
        implementation: None picks the best for the device. One that cannot run raises.
    """
    _check_shapes(q, k, v, g, beta, initial_state, segment_ids)
    scale = k.shape[-1] ** -0.5 if scale is None else float(scale)

    def choose(gradient: bool, q: Array, k: Array, v: Array, g: Array, *_: Any) -> tuple[Choice]:
        probe = DeltaRuleProbe.like(q, k, v, g)
        return (OPERATION.choose(implementation, q, k, v, probe=probe, gradient=gradient),)

    run = functools.partial(run_differentiable, choose, functools.partial(_run, scale))
    token, state = "batch time heads", "batch heads"
    optional = (None if initial_state is None else state, None if segment_ids is None else "batch")
    inputs = (q, k, v, g, beta, initial_state, segment_ids)
    local = functools.partial(run_across_shards, run) if time_shards(q.shape[1]) > 1 else run
    return on_shards(local, inputs, (*[token] * 5, *optional), (token, state))


@functools.partial(jax.jit, static_argnames=("scale", "choice"))
def _run(
    scale: float,
    choice: Choice,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    segment_ids: Array | None,
) -> tuple[Array, Array]:
    batch, time, heads, key = k.shape
    dtype = jnp.result_type(q, k, v, float)
    operand_dtype = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    q, k, v = (x.astype(operand_dtype) for x in (q, k, v))
    g = g.astype(jnp.float32).reshape(batch, time, heads, -1)
    beta = beta.astype(jnp.float32)
    state = jnp.zeros((batch, heads, key, v.shape[-1])) if state is None else state
    document = jnp.zeros((batch, time), jnp.int32)
    if segment_ids is not None:
        document, real = document_index(segment_ids), segment_ids[..., None] != 0
        q, k, v, g = (jnp.where(real[..., None], x, 0) for x in (q, k, v, g))
        beta = jnp.where(real, beta, 0)
    inputs = (q, k, v, g, beta, state.astype(jnp.float32), document, scale)
    out, state = choice.function("run")(*inputs)
    return out.astype(dtype), state


def _check_shapes(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None, ids: Array | None
) -> None:
    if q.ndim != 4 or 0 in q.shape:
        raise ValueError(f"q must be [batch, time, heads, key] and not empty, but is {q.shape}.")
    batch, time, heads, key = q.shape
    tokens, value = (batch, time, heads), v.shape[-1]
    for name, x, shapes in (
        ("k", k, [q.shape]),
        ("v", v, [(*tokens, value)]),
        ("g", g, [q.shape, tokens]),
        ("beta", beta, [tokens]),
        ("initial_state", state, [(batch, heads, key, value)]),
        ("segment_ids", ids, [(batch, time)]),
    ):
        if x is not None and x.shape not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise ValueError(f"With q of shape {q.shape}, {name} must be {wanted}, not {x.shape}.")
