"""The base of all softmax attention variants: training, prefill and KV cache updates."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from kvlab.attention.base import Attention, Context
from kvlab.attention.cache import Entries, SlotCache
from kvlab.attention.cache.attending import attend_to, attend_to_shared, attention_mass
from kvlab.attention.cache.exact import ExactTokens
from kvlab.attention.cache.formats import Role, formats_for
from kvlab.attention.cache.headwise import PooledCache
from kvlab.attention.cache.moves import repeated
from kvlab.attention.cache.ring import RingCache
from kvlab.configs.attention import FIX_FACTORS, AttentionConfig
from kvlab.errors import KvlabError
from kvlab.kernels_pallas import DotScores, causal_attention
from kvlab.kernels_pallas.decode.scores import Scores, unchanged
from kvlab.kernels_pallas.padding import pad_to
from kvlab.layers.linear import linear
from kvlab.layers.norms import RMSNorm
from kvlab.parallel.sharding import kv_head_copies

Inputs = Float[Array, "batch time width"]
Positions = Int[Array, "batch time"]
# `decode_attention` over the filled slots: from scores and value parts to each part's sum.
Attend = Callable[[Scores, Sequence[Any] | None], tuple[Array, ...]]


class Projections(NamedTuple):
    """A layer's effective query, key and value matrices."""

    query: Float[Array, "width head key"]
    key: Float[Array, "width group key"]
    value: Float[Array, "width group value"]


class SoftmaxAttention(Attention):
    """Softmax attention. Subclasses define what is cached and how keys and values are rebuilt."""

    # Whether `expand` and `decode` accept entries whose KV heads are each repeated, which lets a
    # wide tensor axis split the cache. It is not inherited: a subclass may have weights by group.
    reads_repeated_kv_heads: ClassVar[bool] = False
    # Whether `decode` only hands `cache.parts` to `attend`, so that they can stay quantised. It
    # is read from the class that defines `decode`. Otherwise the cache is dequantised first.
    decodes_stored_parts: ClassVar[bool] = False

    def __init__(
        self, config: AttentionConfig, rngs: nnx.Rngs, value_dim: int | None = None
    ) -> None:
        super().__init__(config, rngs)
        self.scale = config.scale or config.head_dim**-0.5
        values = config.num_heads * (value_dim or config.head_dim)
        self.output = linear(
            values, config.width, config, rngs, config.output_init_scale, role="output"
        )
        gated = config.output_gate
        self.gate = linear(config.width, values, config, rngs, role="qkv") if gated else None
        self.sink_logits = nnx.Param(jnp.zeros(config.num_heads)) if config.sink_logits else None

    @abc.abstractmethod
    def queries(self, x: Inputs, positions: Positions) -> Float[Array, "batch time head key"]:
        """Returns each head's queries, rotated but not yet scaled."""
        raise NotImplementedError

    @abc.abstractmethod
    def compress(self, x: Inputs, positions: Positions) -> Entries:
        """Returns the entries that the KV cache stores for each token."""
        raise NotImplementedError

    @abc.abstractmethod
    def expand(
        self, entries: Entries, positions: Positions
    ) -> tuple[Float[Array, "batch time group key"], Float[Array, "batch time group value"]]:
        """Reconstructs full keys and values from cached entries."""
        raise NotImplementedError

    def decode(
        self, x: Inputs, positions: Positions, cache: SlotCache, attend: Attend
    ) -> Float[Array, "batch head value"]:
        """Attends from one token, already in the cache. Override it to avoid expanding."""
        keys, values = (jnp.moveaxis(part, 1, -1) for part in self.expand(*cache.read()))
        scores = DotScores((self.scale * self.queries(x, positions)[:, 0],), (keys,))
        return attend(scores, [values])[0]

    def role_of(self, entry: str) -> Role:
        """Tells a quantised cache whether an entry is a "key", a "value", or must stay "exact".

        By default an entry whose name starts with "value" is a value, and any other a key. "exact"
        is 16 bits. Integers stay as they are.
        """
        return "value" if entry.startswith("value") else "key"

    @property
    def learned_sinks(self) -> Float[Array, " head"] | None:
        """The learned sink logits as an array, if the layer has them."""
        return None if self.sink_logits is None else self.sink_logits[...]

    @property
    def stores_heads_apart(self) -> bool:
        """Whether each KV head can have its own capacity, as a `HeadwiseCache` gives it."""
        return False

    @property
    def can_share_prefix(self) -> bool:
        """Whether rows can attend to one copy of a prefix. A user's `decode` might not allow it."""
        return not self.config.window and self._decode_author.__module__.startswith("kvlab.")

    @property
    def independent_groups(self) -> int:
        """The number of head groups that share no cached entry, and so can evict separately."""
        return 1

    @property
    def expands_by_position(self) -> bool:
        """Whether `expand` reads the positions, as it does to rotate rebuilt keys."""
        entries, positions = self.shapes_of(type(self).compress), np.zeros((1, 1), np.int32)
        traced = jax.make_jaxpr(type(self).expand)(self, entries, positions).jaxpr
        return any(x is traced.invars[-1] for step in traced.eqns for x in step.invars)

    @property
    def num_key_heads(self) -> int:
        """The number of distinct key heads after expansion."""
        return self.expanded_shape[0]

    @property
    def expanded_shape(self) -> tuple[int, int, int]:
        """The number of key heads, and the widths of a key and of a value."""
        keys, values = self.shapes_of(lambda layer, x, at: layer.expand(layer.compress(x, at), at))
        return *keys.shape[2:], values.shape[3]

    @property
    def whole_entries(self) -> tuple[str, ...] | None:
        """The names of the two entries that are the keys and the values themselves, if any are."""
        names: list[str] = []

        def trace(layer: SoftmaxAttention, x: Inputs, positions: Positions) -> None:
            entries = layer.compress(x, positions)
            for whole in layer.expand(entries, positions):
                names.extend(name for name, entry in entries.items() if entry is whole)

        self.shapes_of(trace)
        return tuple(names) if len(set(names)) == len(names) == 2 else None

    def init_cache(self, batch: int, capacity: int) -> SlotCache:
        def stored(part: Any) -> jax.ShapeDtypeStruct:
            groups, width = part.shape[2:]
            copies = kv_head_copies(groups, self.config.num_heads)
            return jax.ShapeDtypeStruct((1, 1, copies * groups, width), part.dtype)

        entries = self.shapes_of(type(self).compress)
        if vars(type(self)).get("reads_repeated_kv_heads"):
            entries = jax.tree.map(stored, entries)
        empty, window = SlotCache.empty(entries, batch, capacity), self.config.window
        return RingCache.like(empty, window) if window else empty

    def quantized(self, empty: SlotCache, cache_dtype: str, evicts: bool) -> SlotCache:
        """Returns an empty cache of this layer, stored as `cache_dtype`."""
        entries = self.shapes_of(type(self).compress)
        roles = {name: self.role_of(name) for name in entries}
        formats = formats_for(cache_dtype, entries, roles, type(self).__name__)
        if not any(x.keeps_exact_tokens for x in formats.values()):
            return empty.quantized(formats, None)
        groups = {name: x.shape[1] for name, x in empty.parts.items()}
        evicting = self.independent_groups if evicts else 1
        exact = ExactTokens.empty(formats, groups, len(empty.lengths), evicting)
        return empty.quantized(formats, exact)

    def __call__(
        self, x: Inputs, context: Context, cache: SlotCache | None = None
    ) -> tuple[Inputs, SlotCache | None]:
        return self.tapped(x, context, cache)[:2]

    def tapped(
        self, x: Inputs, context: Context, cache: SlotCache | None
    ) -> tuple[Inputs, SlotCache | None, dict[str, Array]]:
        if cache is not None and getattr(cache, "window", None) != self.config.window:
            raise KvlabError(
                f"Layer {self.config.index}'s cache does not have its sliding window. Make the "
                "cache with this model, and with SoftmaxAttention's own init_cache."
            )
        if isinstance(cache, PooledCache) and x.shape[1] > 1:
            out, opened, taps = self.tapped(x, context, cache.opened(cache.capacity))
            cache = cache.holding(opened)
            return jnp.where(cache.has_overflowed[:, None, None], jnp.nan, out), cache, taps
        if self.config.rope_switch:
            if cache is not None and not context.cache_is_empty and self.expands_by_position:
                raise KvlabError(
                    f"{type(self).__name__} rotates its keys as it reads them, so it must be told "
                    f"which of LongRoPE's factors they take, as generate does. {FIX_FACTORS}"
                )
            # Padding must not lengthen a document.
            context = replace(context, positions=context.positions * (context.segment_ids != 0))
        entries, taps = self.compress(x, context.positions), {}
        updated = None if cache is None else cache.append(entries, context)
        real, wants_mass = (
            context.segment_ids != 0,
            "mass" in context.taps and not self.config.window,
        )
        weights = real * (1.0 if context.mass_weights is None else context.mass_weights)
        if "queries" in context.taps:
            taps["queries"] = self.queries(x, context.positions)
        if updated is not None and x.shape[1] == 1:
            heads, mass = self._decode(x, context, updated, wants_mass)
            if mass is not None:
                taps["mass"] = mass * weights[..., None]
        else:
            past = None if context.cache_is_empty else cache
            if past is not None and context.max_filled is not None:
                past = past.first(context.max_filled)
            heads = self._attend(x, entries, context, past)
            if wants_mass and updated is not None:
                reach = (past.capacity if past else 0) + x.shape[1]
                taps["mass"] = self._mass(x, context, updated, reach, weights)
        out = self.projected(x, heads)
        if updated is not None:
            # Compiled code cannot raise, so a cache overflow gives NaN instead of a wrong output.
            out = jnp.where(updated.has_overflowed[:, None, None], jnp.nan, out)
            if switch := self.config.rope_switch:
                out = jnp.where(_outgrows(context, switch)[:, None, None], jnp.nan, out)
        return out, updated, taps

    def projected(self, x: Inputs, heads: Array) -> Inputs:
        """Gates the heads' outputs, and projects them to the model's width."""
        heads = heads.reshape(*x.shape[:2], -1)
        return self.output(heads if self.gate is None else heads * jax.nn.sigmoid(self.gate(x)))

    def readable(self, cache: SlotCache) -> SlotCache:
        """Returns the cache as `decode` can take it, which may be dequantised."""
        reads_codes = vars(self._decode_author).get("decodes_stored_parts")
        return cache if reads_codes and cache.kernels_read_parts else cache.dequantized()

    def projections(self) -> Projections:
        """Returns each head's effective projection matrices, at position 0 and without biases.

        Each RMSNorm applies only its learned gain, so that the projections are linear.
        """
        exact = nnx.clone(self)
        for _, module in nnx.iter_modules(exact):
            if isinstance(module, RMSNorm):
                module.epsilon = None
            elif isinstance(module, nnx.Linear):
                module.dtype, module.precision = jnp.float32, jax.lax.Precision.HIGHEST
        width = self.config.width
        x, positions = jnp.eye(width + 1, width)[None], jnp.zeros((1, width + 1), jnp.int32)
        parts = exact.queries(x, positions), *exact.expand(exact.compress(x, positions), positions)
        return Projections(*(part[0, :-1] - part[0, -1] for part in parts))  # without the biases

    def mixing_flops(self, length: int) -> float:
        keys = self.shapes_of(type(self).queries).size
        window = min(self.config.window or length, length)
        return 2 * (keys + self.output.in_features) * (window - window**2 / (2 * length))

    def shapes_of(self, method: Callable[..., Any]) -> Any:
        """Returns the shapes and dtypes that `method(self, x, positions)` gives for one token."""
        x = jax.ShapeDtypeStruct((1, 1, self.config.width), self.config.dtype)
        return jax.eval_shape(method, self, x, jax.ShapeDtypeStruct((1, 1), jnp.int32))

    def _decode(
        self, x: Inputs, context: Context, cache: SlotCache, return_mass: bool
    ) -> tuple[Array, Array | None]:
        dtype, earlier = self.config.dtype, []  # the kernel computes in that dtype
        mass, log_sum_exp = None, jnp.inf

        def cast(scores: Scores) -> Scores:
            return scores.map(lambda query: query.astype(dtype), unchanged, unchanged)

        def attend_to_prefix(scores: Scores, values: Sequence[Any] | None) -> tuple[Array, ...]:
            earlier.append(attend_to_shared(prefix, cast(scores), values))
            return earlier[-1].sums

        def attend(scores: Scores, values: Sequence[Any] | None) -> tuple[Array, ...]:
            nonlocal mass, log_sum_exp
            found = attend_to(cache, cast(scores), values, return_mass)
            found = found.joined(earlier.pop(0)) if earlier else found
            found = found if (sinks := self.learned_sinks) is None else found.beside(sinks)
            sums, mass, log_sum_exp = found  # type: ignore[assignment]
            return tuple(y.astype(dtype) for y in sums)

        if context.shared_prefix is not None:  # only what this run passes to `attend` is used
            prefix = self.readable(context.shared_prefix)
            self.decode(x, context.positions, prefix, attend_to_prefix)
        heads = self.decode(x, context.positions, self.readable(cache), attend)
        if context.summary is not None:
            logits = self._summary_logits(x, context)
            kept = jnp.broadcast_to(log_sum_exp, heads.shape[:2])[:, None]
            heads = context.summary[0].mixed_into(heads[:, None], logits, kept).astype(dtype)
        return heads, mass

    def _summary_logits(self, x: Inputs, context: Context) -> Float[Array, "batch time head"]:
        (summary, weights), positions = context.summary, context.positions
        queries = (self.scale * self.queries(x, at) for at in (positions, 0 * positions))
        return summary.logits(weights, *queries, positions)

    @property
    def _decode_author(self) -> type:
        return next(kind for kind in type(self).__mro__ if "decode" in vars(kind))

    def _attend(
        self, x: Inputs, entries: Entries, context: Context, past: SlotCache | None
    ) -> Float[Array, "batch time head value"]:
        tokens, groups = (entries, context.positions), 1
        segment_ids = context.segment_ids
        if past is not None:
            earlier, filled = past.history()
            both = (earlier, (past.matching(entries), context.positions))
            tokens = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), *both)
            groups = len(past.head_capacities)
            filled = filled.reshape(len(x) * groups, past.capacity).astype(jnp.int32)
            segment_ids = jnp.concatenate([filled, jnp.repeat(segment_ids, groups, 0)], axis=1)
        if (prefix := context.shared_prefix) is not None:
            shared = prefix.read(), prefix.filled.astype(jnp.int32)
            own = (prefix.matching(tokens[0]), tokens[1]), segment_ids
            tokens, segment_ids = jax.tree.map(_after_shared, shared, own)
        queries, (keys, values) = self.queries(x, context.positions), self.expand(*tokens)
        if past is not None and (bias := past.bias) is not None:
            queries, keys = _with_bias(queries, keys, bias / self.scale)
        if past is not None and context.summary is not None:
            logits = self._summary_logits(x, context) / self.scale
            queries, keys, values = _with_first_slot(
                queries, keys, values, logits, context.summary[0].value
            )
            segment_ids = jnp.pad(segment_ids, ((0, 0), (1, 0)), constant_values=1)
        heads = causal_attention(
            *(_groups_as_rows(y, groups) for y in (queries, keys, values)),
            scale=self.scale,
            segment_ids=segment_ids,
            window=self.config.window,
            sink_logits=self._sinks_by_row(len(x), groups),
        )
        heads = heads.reshape(len(x), groups, *heads.shape[1:]).swapaxes(1, 2)
        return heads.reshape(*x.shape[:2], -1, heads.shape[-1])

    def _mass(
        self, x: Inputs, context: Context, cache: SlotCache, reach: int, weights: Array
    ) -> Float[Array, "batch head slot"]:
        """Returns the attention that a prompt, already cached, gave to the first `reach` slots."""
        (batch, time), groups = context.segment_ids.shape, len(cache.head_capacities)
        queries = self.scale * self.queries(x, context.positions)
        keys = self.expand(*cache.first(reach).read())[0]
        if (bias := cache.bias) is not None:
            queries, keys = _with_bias(queries, keys, bias[..., : keys.shape[1]])
        later = context.lengths[:, None] - jnp.cumsum(context.segment_ids != 0, axis=1)
        visible = (cache.head_lengths[..., None] - later[:, None]).reshape(-1, time)
        mass = attention_mass(
            _groups_as_rows(queries, groups),
            _groups_as_rows(keys, groups),
            visible,
            jnp.repeat(weights, groups, 0),
            self._sinks_by_row(batch, groups),
        )
        return pad_to(mass, 2, cache.capacity).reshape(batch, -1, cache.capacity)

    def _sinks_by_row(self, batch: int, groups: int) -> Float[Array, "row head"] | None:
        """Returns the sink logits for the rows of `_groups_as_rows`."""
        return (
            None
            if self.learned_sinks is None
            else jnp.tile(self.learned_sinks.reshape(groups, -1), (batch, 1))
        )


def _outgrows(context: Context, length: int) -> Bool[Array, " batch"]:
    """Returns the rows that pass `length` now, and so have cached keys with the wrong RoPE."""
    start = context.positions[:, 0]
    last = context.positions.max(axis=1, where=context.segment_ids == 1, initial=0)
    return (start > 0) & (start <= length) & (last >= length)


def _after_shared(shared: Array, own: Array) -> Array:
    return jnp.concatenate([jnp.repeat(shared, len(own), axis=0), own], axis=1)


def _with_bias(
    queries: Array, keys: Array, bias: Float[Array, "batch group slot"]
) -> tuple[Float[Array, "batch time head key"], Float[Array, "batch length group key"]]:
    """Appends a channel to queries and keys that adds the bias to the first keys' products."""
    channel = repeated(pad_to(bias, 2, keys.shape[1]), keys.shape[2], 1).mT[..., None]
    queries = jnp.concatenate([queries, jnp.ones_like(queries[..., :1])], axis=3)
    return queries, jnp.concatenate([keys, channel.astype(keys.dtype)], axis=3)


def _with_first_slot(
    queries: Array, keys: Array, values: Array, products: Array, value: Array
) -> tuple[Array, Array, Array]:
    """Puts a slot before the others, whose product with each query is given in a new channel."""
    queries = jnp.concatenate([queries, products[..., None].astype(queries.dtype)], axis=3)
    keys = jnp.pad(keys, ((0, 0), (1, 0), (0, 0), (0, 1))).at[:, 0, :, -1].set(1)
    value = repeated(value, values.shape[2], 1)[:, None].astype(values.dtype)
    return queries, keys, jnp.concatenate([value, values], axis=1)


def _groups_as_rows(x: Float[Array, "batch time head width"], groups: int) -> Array:
    """Makes each group of heads a row, so that it can have segment ids of its own."""
    if groups == 1:
        return x
    grouped = x.reshape(*x.shape[:2], groups, -1, x.shape[3]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
