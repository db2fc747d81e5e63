"""The device memory that decoding takes, by arithmetic on a model's shapes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp

from kvlab.attention import SoftmaxAttention
from kvlab.inference.layer_step import prompt_slots
from kvlab.inference.prompts import bucket
from kvlab.inference.runner import Runner, uncut_bytes
from kvlab.layers.packed import Packed
from kvlab.model.block import Block, feed_piece
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of
from kvlab.model.mlp import MLP
from kvlab.model.moe.offloading import expert_names
from kvlab.model.weights import named_weights
from kvlab.retention import H2O, Policy


class Footprint(NamedTuple):
    weights: int
    cache: int  # of the whole batch
    prefill: int  # what reading the prompts takes beside those two
    host: int  # offloaded experts, and a full cache that a policy keeps there

    @property
    def peak(self) -> int:
        return self.weights + self.cache + self.prefill


@dataclass(frozen=True)
class Workload:
    """A batch of prompts of one length, and how they are decoded."""

    batch: int
    context: int
    new_tokens: int
    policy: Policy | None = None
    cache_dtype: str | None = None
    prefill_chunk: int | None = None
    expert_slots: int | None = None


def footprint(model: Decoder, work: Workload) -> Footprint:
    """Returns the bytes that `generate` would hold on one device. The model may be abstract."""
    spec = CacheSpec.of(model, _without_weights(work.policy), work.cache_dtype)
    runner, policy = Runner(model, spec), work.policy
    capacity = runner.decoding_capacity(work.context, work.new_tokens)
    chunk = min(work.prefill_chunk or bucket(work.context), bucket(work.context))
    row, on_host = spec.row_bytes(capacity), 0
    if policy and spec.small:
        on_host = spec.whole_bytes(capacity) * (getattr(policy, "full_cache", None) != "device")
        row = spec.both_bytes(int(capacity.max()), policy.limits(work.context)[0]) - on_host
    # A later chunk attends to what the earlier ones left.
    held = 0 if chunk >= work.context else min(int(capacity.max()), work.context - 1)
    uncut = uncut_bytes(spec, policy if spec.eviction else None, held, chunk)
    rows = runner.rows_at_once(work.batch, chunk, capacity, uncut)
    rows = work.batch if work.expert_slots else rows
    prefill = rows * max(_activations(x, model, chunk, held) for x in model.blocks)
    prefill += max(_unpacked_bytes(x, model.dtype) for x in model.blocks)
    prefill += rows * row * (rows < work.batch)  # those rows' own cache, until it is copied
    if spec.eviction and policy:
        slots = prompt_slots(policy, held, None, chunk)
        largest = max(slots * x.groups * x.slot_bytes for x in spec.layers if not x.window)
        prefill += rows * (uncut or largest)
    weights, experts = bytes_of(model), 0
    if work.expert_slots:
        experts = bytes_of([named_weights(model)[name] for name in expert_names(model)])
        resident = min(work.expert_slots / model.config.moe.num_experts, 1)
        weights -= round(experts * (1 - resident))
    return Footprint(weights, work.batch * row, prefill, experts + work.batch * on_host)


def _without_weights(policy: Policy | None) -> Policy | None:
    """Returns a policy whose cache is as large, and that needs no weights and no tokenizer."""
    if policy is None or hasattr(policy, "full_cache"):
        return policy
    if hasattr(policy, "predictor") or policy.reread_piece:  # like H2O, a number for each slot
        sizes = {"beyond_prompt": policy.beyond_prompt, "keep_prompt": policy.protects_prompt}
        return H2O(budget=policy.budget, **sizes)  # type: ignore[arg-type]
    return replace(policy, allocation="uniform")


def _activations(block: Block, model: Decoder, time: int, held: int) -> int:
    """Returns the bytes of one row's activations, in the larger of a block's two stages."""
    config, layer = model.config, block.attention
    heads = layer.output.in_features if hasattr(layer, "output") else config.width
    attention = time * (config.width + 2 * heads)  # the residual stream, the queries, the result
    if isinstance(layer, SoftmaxAttention):
        keys, values = layer.shapes_of(lambda own, *x: own.expand(own.compress(*x), x[1]))
        attention += (time + min(held, layer.config.window or held)) * (keys.size + values.size)
    else:
        attention += 8 * time * heads  # a linear layer's gates, and its chunks in float32
    if isinstance(block.mlp, MLP):
        hidden = 3 * block.mlp.up.out_features
    else:
        hidden = config.moe.top_k * (3 * config.moe.width + 2 * config.width)
    feed_forward = 3 * time * config.width + feed_piece(time) * hidden
    return jnp.dtype(model.dtype).itemsize * max(attention, feed_forward)


def _unpacked_bytes(block: Block, dtype: str) -> int:
    sizes = [x.size for x in named_weights(block).values() if isinstance(x, Packed)]
    return jnp.dtype(dtype).itemsize * max(sizes, default=0)
