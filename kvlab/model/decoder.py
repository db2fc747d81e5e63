"""The decoder: embeddings, blocks with a per-layer attention variant, and the output head."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from kvlab.attention import Context
from kvlab.configs.config import Config
from kvlab.configs.fields import check_count
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError, advice, unknown
from kvlab.io.files import digest
from kvlab.kernels_pallas.padding import renumber
from kvlab.kernels_pallas.target import default_dtype
from kvlab.layers.adapted import Adapted
from kvlab.layers.norms import NORMS
from kvlab.layers.packed import Packed
from kvlab.model.block import Block
from kvlab.model.cache import Cache, constrained, empty_cache
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.head import Head, gathered, rows_of
from kvlab.model.moe.host_experts import NOT_RESIDENT, HostExperts, Store
from kvlab.model.origins import BaseModel, Rounding
from kvlab.model.packing import TokenInts, default_positions, padding_last, position_after, reorder
from kvlab.model.stacking import scan_layers
from kvlab.model.weights import checksums, named_weights
from kvlab.parallel.sharding import constrain, entering_layer, follows_mesh
from kvlab.retention import Policy

_TOKEN_TAPS = {"inputs", "midway", "queries", "routes"}
_TAPS = {*_TOKEN_TAPS, "mass", "balance_loss"}
_checksums: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by model


class Pass(NamedTuple):
    """A forward pass's final hidden states, updated cache and requested intermediate values."""

    hidden: Float[Array, "batch time width"]
    cache: Cache | None
    taps: dict[str, dict[int, Array]]  # by name, and then by the layers that have it


class Decoder(nnx.Module):
    """A causal language model. `kvlab.build` and `kvlab.load` make one.

    It is a Flax NNX module and a pytree, so it passes through `jax.jit` and `jax.grad` as it is.
    Its `config` has its settings, and its `tokenizer` is None if it works on token ids alone.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer | None, rngs: nnx.Rngs) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.dtype = resolve_dtype(config.dtype)
        self.rounding: Rounding | None = None  # if its weights are quantised
        self.base: BaseModel | None = None  # if it has an adapter

        def table(rows: int) -> nnx.Param:
            init = nnx.initializers.normal(config.width**-0.5)
            return nnx.Param(init(rngs.params(), (rows, config.width)))

        self.embedding = table(config.vocab_size)
        self.blocks = nnx.List(Block(config, i, self.dtype, rngs) for i in range(config.num_layers))
        self.final_norm = NORMS[config.norm](config.width, config.norm_epsilon)
        self.unembedding = None if config.tie_embeddings else table(config.vocab_size)
        learned = config.position_kind == "learned"
        self.position_table = table(config.position_limit) if learned else None

    def __call__(
        self,
        tokens: TokenInts,
        segment_ids: TokenInts | None = None,
        positions: TokenInts | None = None,
    ) -> Float[Array, "batch time vocab"]:
        """Returns the next-token logits at every position, in float32.

        Args:
            tokens: Token ids.
            segment_ids: Packed documents, with 0 for padding, whose logits are 0.
            positions: By default, each document counts its tokens from 0.
        """
        inputs = [x if x is None else jnp.asarray(x) for x in (tokens, segment_ids, positions)]
        self.check_inputs(*inputs)  # type: ignore[arg-type]
        return self._forward(*inputs)

    @jax.jit
    def _forward(self, *inputs: Any) -> Array:
        return self.logits(self.hidden_states(*inputs).hidden)

    @follows_mesh
    def logits(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        """Applies the output head to final hidden states."""
        return head_of(self)(hidden)

    def init_cache(
        self,
        batch: int,
        capacity: int | Sequence[int],
        *,
        policy: Policy | None = None,
        cache_dtype: str | None = None,
    ) -> Cache:
        """Returns an empty cache for `batch` rows.

        Args:
            capacity: The most tokens in a row, or a number for each layer.
            policy: Keeps the cache within a budget in `prefill` and `decode_step`.
            cache_dtype: Stores the KV cache in a format such as "int8" or "lean4".
            batch: The number of sequences.
        """
        capacities = np.ravel(capacity).tolist() * (1 if np.ndim(capacity) else len(self.blocks))
        if len(capacities) != len(self.blocks):
            raise KvlabError(
                f"Give one capacity, or one for each of the {len(self.blocks)} layers."
            )
        check_count("batch", batch)
        for slots in set(capacities):
            check_count("capacity", slots, least=0)
        spec = CacheSpec.of(self, policy, cache_dtype, batch)
        spec.require_one_cache()
        return empty_cache(self, spec, batch, np.array(capacities)[:, None])

    @follows_mesh
    def hidden_states(
        self,
        tokens: TokenInts,
        segment_ids: TokenInts | None = None,
        positions: TokenInts | None = None,
        *,
        cache: Cache | None = None,
        cache_is_empty: bool = False,
        max_filled: int | None = None,
        remat: bool = False,
        taps: Collection[str] = (),
        mass_weights: Array | None = None,
        run_block: Callable[..., Any] = Block.__call__,
        padding_is_last: bool = False,
    ) -> Pass:
        """Returns the hidden states after the final norm, and the cache with the tokens added.

        It evicts nothing: `prefill` and `decode_step` do. `cache_is_empty` promises that the cache
        holds nothing, and `max_filled` that no row holds more slots, which saves reading the rest.
        `padding_is_last` promises that no real token follows padding, which saves reordering.
        `remat` recomputes each block in the backward pass, and `run_block` stands in for calling
        it. `taps` names what to return from inside each layer that has it:

            inputs [batch, time, width]: the attention layer's input, after the norm
            midway [batch, time, width]: the residual stream after its attention
            queries [batch, time, head, key]
            mass [batch, head, slot]: the attention that the cache's slots get from these tokens,
                each weighted by `mass_weights`. It needs a cache, and one document to a row.
                A layer with a sliding window has none.
            routes [batch, time, choice], and balance_loss [batch]
        """
        if unknown_taps := set(taps) - _TAPS:
            raise KvlabError(unknown("tap", min(unknown_taps), _TAPS))
        if "mass" in taps and cache is None:
            raise KvlabError(
                "The mass tap is over a cache's slots. Pass cache=model.init_cache(...)."
            )
        tokens = jnp.asarray(tokens)
        segment_ids, positions = (
            x if x is None else jnp.asarray(x) for x in (segment_ids, positions)
        )
        self.check_inputs(tokens, segment_ids, positions)
        restore = None
        if segment_ids is None:
            segment_ids = jnp.ones(tokens.shape, jnp.int32)
        elif tokens.shape[1] > 1 and not padding_is_last:
            order, restore = padding_last(segment_ids)
            tokens, segment_ids, positions, mass_weights = jax.tree.map(
                lambda x: reorder(x, order), (tokens, segment_ids, positions, mass_weights)
            )
        segment_ids = renumber(segment_ids)
        if positions is None:
            start = jnp.zeros(len(tokens), jnp.int32) if cache is None else cache.next_position
            positions = default_positions(segment_ids, start)
        context = Context(
            positions.astype(jnp.int32),
            segment_ids,
            cache_is_empty,
            frozenset(taps),
            mass_weights,
            max_filled,
        )

        run_block = jax.checkpoint(run_block) if remat else run_block
        x, layers, found = self._through_blocks(run_block, tokens, context, cache)
        tapped = {name: {i: y[name] for i, y in found.items() if name in y} for name in taps}
        x = jnp.where(segment_ids[..., None] != 0, self.final_norm(x), 0)
        if cache is not None:
            position = position_after(context, cache.next_position)
            cache = constrained(replace(cache.with_layers(layers), next_position=position))
        if restore is not None:
            by_token = {name: tapped[name] for name in _TOKEN_TAPS & tapped.keys()}
            x, by_token = jax.tree.map(lambda y: reorder(y, restore), (x, by_token))
            tapped |= by_token
        return Pass(x, cache, tapped)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        eos = self.tokenizer.eos_id if self.tokenizer else None
        return self.config.sampling.stop_tokens or (() if eos is None else (eos,))

    def fingerprint(self) -> str:
        """Returns a hash of the weights that no dtype, quantisation or placement changes."""
        arrays, exact = dict[str, Any](), dict(self.rounding.checksums if self.rounding else ())
        for name, x in named_weights(self).items():
            if isinstance(x, Adapted):
                arrays |= {f"{name}.lora_a": x.lora_a, f"{name}.lora_b": x.lora_b}
                x = x.base
            arrays |= {} if isinstance(x, Packed) else {name: x}
        sources, sums = _checksums.get(self, ((), {}))
        if [id(x()) for x in sources] != [*map(id, arrays.values())]:  # a weight was replaced
            sums = checksums(arrays, "bfloat16")
            if all(isinstance(x, jax.Array) for x in arrays.values()):  # which cannot change
                _checksums[self] = [*map(weakref.ref, arrays.values())], sums
        for index, store in self.host_experts.items():
            stacks = {f"blocks.{index}.mlp.experts.{n}": x for n, x in store.stacks.items()}
            sums = sums | {name: x.checksum for name, x in stacks.items() if name not in exact}
        return digest(sorted((exact | sums).items()), 16)

    @property
    def weight_dtype(self) -> str | None:
        """What the weights are quantised to, if they are: "int8" or "int4"."""
        return self.rounding.dtype if self.rounding else None

    @property
    def has_plain_weights(self) -> bool:
        return self.rounding is None and self.base is None

    def rounding_settings(self) -> dict[str, str]:
        """Returns what tells a quantised model from the exact one, whose fingerprint it has."""
        calibration = self.rounding and self.rounding.calibration
        named = {"weight_dtype": self.weight_dtype, "weight_calibration": calibration}
        return {name: x for name, x in (named | {"expert_dtype": self.expert_dtype}).items() if x}

    @property
    def host_experts(self) -> dict[int, Store]:
        """The offloaded experts' weights by layer index. Empty if no expert is offloaded."""
        experts = (getattr(block.mlp, "experts", None) for block in self.blocks)
        return {index: x.store for index, x in enumerate(experts) if isinstance(x, HostExperts)}

    @property
    def expert_dtype(self) -> str | None:
        """What `load` rounded the offloaded experts to, if it did. The fingerprint ignores that."""
        return next((store.rounded_to for store in self.host_experts.values()), None)

    def require_resident(self) -> "Decoder":
        """Returns the model, or raises if its experts are offloaded to the host."""
        if self.host_experts:
            raise KvlabError(NOT_RESIDENT)
        return self

    def require_plain_weights(self, job: str) -> None:
        """Refuses a quantised or adapted model for a job that rewrites its weights."""
        if self.base:
            raise KvlabError(f"{job} takes no adapter. Run kvlab export --merge, and load that.")
        if self.rounding:
            raise KvlabError(
                f"{job} needs exact weights, and these are {self.weight_dtype}. Load the original "
                "without --weight-dtype. The result can be quantised."
            )

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            remedy = advice(
                "name a hub model or folder that has one with --tokenizer",
                "pass tokenizer= to kvlab.load",
            )
            raise KvlabError(
                f"This model has no tokenizer.json, so it works only on token ids. {remedy}"
            )
        return self.tokenizer

    def check_inputs(
        self,
        tokens: Array | np.ndarray,
        segment_ids: Array | None = None,
        positions: Array | None = None,
    ) -> None:
        """Validates shapes and token ids. Under `jit`, a bad id or position gives NaN instead."""
        if tokens.ndim != 2 or 0 in tokens.shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise KvlabError(
                f"tokens must be integers shaped [batch, time], not {tokens.dtype}{tokens.shape}."
            )
        for name, x in (("segment_ids", segment_ids), ("positions", positions)):
            if x is not None and x.shape != tokens.shape:
                raise KvlabError(f"{name} must have shape {tokens.shape}, not {x.shape}.")
        if segment_ids is None and positions is None:
            self.check_length(tokens.shape[1])
        if not any(isinstance(x, jax.core.Tracer) for x in (tokens, segment_ids)):
            ids = np.where(True if segment_ids is None else np.asarray(segment_ids), tokens, 0)
            if (bad := ids[(ids < 0) | (ids >= self.config.vocab_size)]).size:
                raise KvlabError(
                    f"Token id {bad[0]} is outside the vocabulary of {self.config.vocab_size}. "
                    "Use the model's own tokenizer."
                )

    def check_length(self, length: int) -> None:
        if self.position_table is not None and length > self.config.position_limit:
            raise KvlabError(
                f"This model has learned {self.config.position_limit} positions, and {length} "
                "tokens do not fit. Use fewer, or a model with RoPE."
            )

    def _through_blocks(
        self,
        run_block: Callable[..., Any],
        tokens: TokenInts,
        context: Context,
        cache: Cache | None,
    ) -> tuple[Array, list[Any], dict[int, dict[str, Array]]]:
        """Returns the last block's output, and each layer's updated cache and taps."""
        x, layers, found = self.embed(tokens, context), list[Any](), {}
        entering = functools.partial(entering_layer, is_trained=self.has_plain_weights)
        if isinstance(self.blocks, dict):  # stacked for training, which has no cache
            x, found = scan_layers(
                self.blocks, lambda *y: run_block(*entering(*y), context, None)[::2], x
            )
            return x, [], found
        for index, block in enumerate(self.blocks):
            layer = None if cache is None else cache.layer_after(layers)
            with jax.named_scope(f"layer_{index}"):
                x, layer, found[index] = run_block(*entering(block, x), context, layer)
            layers.append(layer)
        return x, layers, found

    @jax.named_scope("embedding")
    def embed(self, tokens: TokenInts, context: Context) -> Array:
        def look_up(table: nnx.Param, index: Array) -> Array:
            index = jnp.where(context.segment_ids != 0, index, 0)
            rows = rows_of(gathered(table.get_value()), index)
            return constrain(rows.astype(self.dtype), "batch time")

        x = self.config.embedding_scale * look_up(self.embedding, tokens)
        if self.position_table is not None:
            x += look_up(self.position_table, context.positions)
        return x


def head_of(model: Decoder) -> Head:
    table = model.embedding if model.unembedding is None else model.unembedding
    return Head(table.get_value(), model.dtype, model.config.logit_divisor)


def resolve_dtype(dtype: str) -> str:
    return default_dtype() if dtype == "auto" else dtype
