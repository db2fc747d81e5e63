"""`causal_attention`: its input checks, its choice of back end, its sharding and its probe."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.backend import Choice, Implementation, Operation, run_differentiable
from kvlab.kernels_pallas.blocks import TpuBlocks
from kvlab.kernels_pallas.causal.xla import Call
from kvlab.kernels_pallas.checks import Probe, largest_blocks, normal, packed_ids, ragged_length
from kvlab.kernels_pallas.padding import renumber
from kvlab.parallel.mesh import CONTEXT_AXIS
from kvlab.parallel.sharding import on_shards, time_shards

if TYPE_CHECKING:
    from jaxtyping import Float, Int


OPERATION = Operation("causal_attention", __package__, ("splash", "cudnn", "triton"))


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
    OPERATION.require_arrays(q, k, v, optional=(segment_ids, sink_logits))
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and q.shape[::3] == k.shape[::3]
        and 0 < q.shape[1] <= k.shape[1]
        and q.shape[2] % k.shape[2] == 0
    ):
        raise KvlabError(
            "Expected q [batch, time, heads, key], k [batch, length, groups, key] and v [batch, "
            "length, groups, value], with time <= length and groups dividing heads; "
            f"got {q.shape}, {k.shape} and {v.shape}."
        )
    if segment_ids is not None and segment_ids.shape != k.shape[:2]:
        raise KvlabError(f"segment_ids must have shape {k.shape[:2]}, not {segment_ids.shape}.")
    if window is not None and window < 1:
        raise KvlabError(f"window must be at least 1, or None, not {window}.")
    if sink_logits is not None and sink_logits.shape not in (q.shape[2:3], q.shape[::2]):
        raise KvlabError(f"sink_logits must be [heads] or [batch, heads], not {sink_logits.shape}.")
    window = window if window and window < k.shape[1] else None
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    ids = jnp.ones(k.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    is_sharded = q.shape[1] == k.shape[1] and time_shards(q.shape[1]) > 1
    may_be_packed, has_sinks = segment_ids is not None or is_sharded, sink_logits is not None

    def choose(gradient: bool, q: Array, k: Array, v: Array, *_: Any) -> tuple[Choice, Choice]:
        probe = CausalProbe.like(q, k, v, window, has_sinks)
        pick = functools.partial(OPERATION.choose, implementation, probe=probe, gradient=gradient)
        # Only the values of the ids show whether rows are packed, so both cases get a back end.
        plain = packed = pick(q, k, v, False, has_sinks)
        if plain.backend == "cudnn" and may_be_packed:
            packed = pick(q, k, v, True)
        return plain, packed

    def run(q: Array, k: Array, v: Array, ids: Array, sinks: Array | None = None) -> Array:
        attend = functools.partial(_run, scale, window)
        return run_differentiable(choose, attend, q, k, v, ids, sinks)

    heads = "batch time heads" if is_sharded else "batch . heads"
    inputs, axes = [q, k, v, ids], [heads, heads, heads, "batch"]
    if sink_logits is not None:
        inputs.append(jnp.broadcast_to(sink_logits, q.shape[::2]).astype(jnp.float32))
        axes.append("batch heads")
    attend = functools.partial(_attend_across_shards, run, window) if is_sharded else run
    return on_shards(attend, tuple(inputs), tuple(axes), heads)


@functools.partial(jax.jit, static_argnames=("scale", "window", "plain", "packed"))
def _run(scale: float, window: int | None, plain: Choice, packed: Choice, *inputs: Any) -> Array:
    q, k, v, segment_ids, sinks = inputs
    ids, dtype = renumber(segment_ids), jnp.result_type(q, k, v, float)

    def zeroed(x: Array) -> Array:
        return jnp.where(ids[:, -x.shape[1] :, None, None] != 0, x, 0).astype(dtype)

    def attend(choice: Choice) -> Array:
        call = Call(zeroed(q), zeroed(k), zeroed(v), ids, sinks, scale, window)
        return zeroed(choice.function("attend")(call))

    if plain == packed:
        return attend(plain)
    # If each row is one right-padded document, a causal mask suffices.
    is_plain = jnp.all(ids <= 1) & jnp.all(jnp.diff(ids, axis=1) <= 0)
    return lax.cond(is_plain, lambda: attend(plain), lambda: attend(packed))


def _attend_across_shards(attend: Callable[..., Array], window: int | None, *inputs: Any) -> Array:
    """Attends from this shard of the rows to itself and all earlier ones: context parallelism.

    `segment_ids` cover whole rows. Keys and values are gathered one KV head at a time, and again in
    the backward pass, so that a device never holds a whole row's for a whole layer.
    The last shard has the most keys, so this takes about twice as long as an even division would.
    """
    q, k, v, segment_ids, *sinks = inputs
    (batch, time, heads, _), groups, length = q.shape, k.shape[2], segment_ids.shape[1]
    reach = min(length, time + window - 1) if window else length

    def ending_here(x: Array) -> Array:
        """Returns the `reach` tokens that end with this shard's, after any padding."""
        padded = jnp.pad(x, [(0, 0), (reach - time, 0), *[(0, 0)] * (x.ndim - 2)])
        return lax.dynamic_slice_in_dim(padded, lax.axis_index(CONTEXT_AXIS) * time, reach, axis=1)

    def by_group(x: Array, axis: int) -> Array:
        split = x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])
        return jnp.moveaxis(split, axis, 0)

    @jax.checkpoint
    def attend_group(group: list[Array]) -> Array:
        q, k, v, *sinks = group
        k, v = (ending_here(lax.all_gather(x, CONTEXT_AXIS, axis=1, tiled=True)) for x in (k, v))
        return attend(q, k, v, ending_here(segment_ids), *sinks)

    split = [by_group(x, 2) for x in (q, k, v)] + [by_group(x, 1) for x in sinks]
    out = lax.map(attend_group, split)
    return jnp.moveaxis(out, 0, 2).reshape(batch, time, heads, -1)


@dataclass(frozen=True)
class CausalProbe(Probe):
    operation = OPERATION.name

    time: int
    heads: int
    groups: int
    key: int
    value: int
    has_past: bool = False
    has_window: bool = False
    has_sinks: bool = False
    is_packed: bool = True
    is_long: bool = False  # whether it stands for rows on which a TPU doubles its blocks

    @classmethod
    def like(
        cls, q: Array, k: Array, v: Array, window: int | None, has_sinks: bool
    ) -> "CausalProbe":
        (_, time, heads, key), groups, table = q.shape, min(k.shape[2], 2), largest_blocks()
        return cls(
            jnp.result_type(q, k, v, float).name,
            time=ragged_length(time, 128, table.causal_tokens),
            heads=heads // k.shape[2] * groups,
            groups=groups,
            key=key,
            value=v.shape[3],
            has_past=k.shape[1] > time,
            has_window=window is not None,
            has_sinks=has_sinks,
            is_long=time >= table.causal_long_row,
        )

    def inputs(self, random: np.random.Generator) -> tuple:
        length = self.time + 150 * self.has_past
        return (
            normal(random, (2, self.time, self.heads, self.key), self.dtype),
            normal(random, (2, length, self.groups, self.key), self.dtype),
            normal(random, (2, length, self.groups, self.value), self.dtype),
            *[3 + normal(random, (self.heads,), "float32")] * self.has_sinks,
        )

    def call(self, backend: str | None, *inputs: Any) -> Any:
        q, k, v, *sinks = inputs
        ids: Any = packed_ids(*k.shape[:2]) if self.is_packed and backend != "cudnn" else None
        # So short that one token more or less stands out from bf16's rounding.
        window = self.time // 7 if self.has_window else None
        logits = sinks[0] if sinks else None
        return causal_attention(q, k, v, segment_ids=ids, window=window, sink_logits=logits)

    def blocks(self, table: Any) -> Any:
        doubles = self.is_long and isinstance(table, TpuBlocks)
        return replace(table, causal_long_row=self.time) if doubles else table
