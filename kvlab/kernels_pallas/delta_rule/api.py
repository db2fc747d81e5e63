"""`gated_delta_rule`: its input checks, its choice of back end, its sharding and its probe."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.backend import Choice, Implementation, Operation, run_differentiable
from kvlab.kernels_pallas.checks import Probe, largest_blocks, normal, packed_ids, ragged_length
from kvlab.kernels_pallas.delta_rule.tile import Operands
from kvlab.kernels_pallas.padding import document_index
from kvlab.kernels_pallas.products import einsum
from kvlab.parallel.mesh import CONTEXT_AXIS
from kvlab.parallel.sharding import on_shards, time_shards

if TYPE_CHECKING:
    from jaxtyping import Float, Int


OPERATION = Operation("gated_delta_rule", __package__, ("pallas", "triton", "mosaic"))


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
    OPERATION.require_arrays(q, k, v, g, beta, optional=(initial_state, segment_ids))
    if q.ndim != 4 or 0 in q.shape:
        raise KvlabError(f"q must be [batch, time, heads, key] and not empty, but is {q.shape}.")
    batch, time, heads, key = q.shape
    tokens, value = (batch, time, heads), v.shape[-1]
    for name, x, shapes in (
        ("k", k, [q.shape]),
        ("v", v, [(*tokens, value)]),
        ("g", g, [q.shape, tokens]),
        ("beta", beta, [tokens]),
        ("initial_state", initial_state, [(batch, heads, key, value)]),
        ("segment_ids", segment_ids, [(batch, time)]),
    ):
        if x is not None and x.shape not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise KvlabError(f"With q of shape {q.shape}, {name} must be {wanted}, not {x.shape}.")
    scale = key**-0.5 if scale is None else float(scale)

    def choose(gradient: bool, q: Array, k: Array, v: Array, g: Array, *_: Any) -> tuple[Choice]:
        probe = DeltaRuleProbe.like(q, k, v, g)
        return (OPERATION.choose(implementation, q, k, v, probe=probe, gradient=gradient),)

    run = functools.partial(run_differentiable, choose, functools.partial(_run, scale))
    token, state = "batch time heads", "batch heads"
    optional = (None if initial_state is None else state, None if segment_ids is None else "batch")
    inputs = (q, k, v, g, beta, initial_state, segment_ids)
    local = functools.partial(_run_across_shards, run) if time_shards(time) > 1 else run
    return on_shards(local, inputs, (*[token] * 5, *optional), (token, state))


@functools.partial(jax.jit, static_argnames=("scale", "choice"))
def _run(scale: float, choice: Choice, *inputs: Any) -> tuple[Array, Array]:
    q, k, v, g, beta, state, segment_ids = inputs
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
    regular = Operands(q, k, v, g, beta, state.astype(jnp.float32), document)
    out, state = choice.function("run")(regular, scale)
    return out.astype(dtype), state


def _run_across_shards(run: Callable[..., Any], *inputs: Any) -> tuple[Array, Array]:
    """Returns this shard's outputs and the rows' final state, under context parallelism.

    Both are affine in the initial state. So each shard runs once from a zero state, and once from
    the identity with zero values, which gives the linear part. Only these two matrices per head
    pass between devices. `segment_ids` cover whole rows.
    """
    q, k, v, g, beta, state, segment_ids = inputs
    (batch, time, heads, key), shard = k.shape, lax.axis_index(CONTEXT_AXIS)
    ids, identity = None, jnp.broadcast_to(jnp.eye(key), (batch, heads, key, key))
    if segment_ids is not None:
        ids = lax.dynamic_slice_in_dim(segment_ids, shard * time, time, axis=1)
        identity *= _continues_a_document(segment_ids, time)[:, shard, None, None, None]
    out, written = run(q, k, v, g, beta, None, ids)
    reads, transition = jax.checkpoint(run)(q, k, jnp.zeros_like(k), g, beta, identity, ids)

    def cross(entering: Array, shard: tuple[Array, Array]) -> tuple[Array, Array]:
        return einsum("bhjk,bhkv->bhjv", shard[0], entering, jnp.float32) + shard[1], entering

    start = jnp.zeros_like(written) if state is None else state.astype(jnp.float32)
    final, entering = lax.scan(cross, start, lax.all_gather((transition, written), CONTEXT_AXIS))
    carried = einsum("bthk,bhkv->bthv", reads, entering[shard], out.dtype)
    return (out + carried).astype(out.dtype), final


def _continues_a_document(segment_ids: Array, time: int) -> Array:
    """Returns [batch, shard]: whether the state before a shard feeds its first real token."""
    document = document_index(segment_ids).reshape(len(segment_ids), -1, time)
    real = segment_ids.reshape(document.shape) != 0
    first = jnp.where(real, document, document[..., -1:]).min(axis=-1)
    return first == jnp.pad(document[:, :-1, -1], ((0, 0), (1, 0)))


@dataclass(frozen=True)
class DeltaRuleProbe(Probe):
    operation = OPERATION.name

    time: int
    heads: int
    key: int
    value: int
    decays_by_channel: bool  # as KDA does; Gated DeltaNet has one decay for each head

    @classmethod
    def like(cls, q: Array, k: Array, v: Array, g: Array) -> "DeltaRuleProbe":
        (_, time, heads, key), table = k.shape, largest_blocks()
        if time > 1:  # a single token's kernel takes several heads together, so it keeps them all
            step = table.delta_chunk * table.delta_chunks  # of a TPU's grid
            time = step + 70 if time > step else ragged_length(time, 16, table.delta_chunk)
            heads = min(heads, 2)
        dtype = "bfloat16" if jnp.result_type(q, k, v, float) == jnp.bfloat16 else "float32"
        return cls(dtype, time, heads, key, v.shape[3], g.ndim == 4)

    def inputs(self, random: np.random.Generator) -> tuple:
        tokens = (2, self.time, self.heads)
        q, k = (normal(random, (*tokens, self.key), "float32") for _ in "qk")
        q, k = ((x / np.linalg.norm(x, axis=3, keepdims=True)).astype(self.dtype) for x in (q, k))
        v = normal(random, (*tokens, self.value), self.dtype)
        # Mostly mild, so that the state lasts for several chunks, and now and then steep.
        g = -np.exp(normal(random, k.shape if self.decays_by_channel else tokens, "float32", 2) - 5)
        state = normal(random, (2, self.heads, self.key, self.value), "float32")
        return q, k, v, g, random.random(tokens, np.float32), state

    def call(self, backend: str | None, *inputs: Any) -> Any:
        q, k, v, g, beta, state = inputs
        ids: Any = packed_ids(2, self.time) if self.time > 1 else None
        return gated_delta_rule(q, k, v, g, beta, initial_state=state, segment_ids=ids)
