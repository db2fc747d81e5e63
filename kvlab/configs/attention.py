"""The settings of RoPE and of each attention variant, and the config of one attention layer."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any, Literal

from pydantic import Field

from kvlab.configs.fields import Count, CountOrZero, NonNegative, Positive, config_class
from kvlab.errors import KvlabError

FIX_FACTORS = (
    "Load the model with --rope-factors long, for one set of factors at every length, or with "
    "--rope-factors short, to stay within the original context (rope_factors= in kvlab.load)."
)


@config_class
class RopeScaling:
    """Settings that extend rotary position embeddings (RoPE), named as in transformers."""

    kind: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: Positive = 1.0  # how many times longer the context becomes
    original_context: Count = 4096  # the context before scaling
    low_freq_factor: Positive = 1.0  # for llama3
    high_freq_factor: Positive = 4.0  # for llama3
    beta_fast: Positive = 32.0  # for YaRN
    beta_slow: Positive = 1.0  # for YaRN
    truncate: bool = True  # for YaRN
    mscale: NonNegative = 0.0  # for YaRN
    mscale_all_dim: NonNegative = 0.0  # for YaRN
    attention_factor: Positive | None = None  # for YaRN and LongRoPE
    short_factor: tuple[Positive, ...] = ()  # for LongRoPE: a divisor of each pair's frequency
    long_factor: tuple[Positive, ...] = ()  # the same, for long sequences
    # Under "by_length", all of a sequence takes the long factors if it is longer than
    # `original_context`.
    factor_set: Literal["by_length", "short", "long"] = "by_length"
    llama_4_scaling_beta: NonNegative = 0.0  # for any kind: scales queries past `original_context`

    def __post_init__(self) -> None:
        if self.kind == "none" and self.factor != 1:
            raise KvlabError("rope_scaling.factor has no effect until rope_scaling.kind is set.")
        if self.low_freq_factor >= self.high_freq_factor:
            raise KvlabError("rope_scaling.low_freq_factor must be below high_freq_factor.")
        if self.kind != "longrope":
            if self.short_factor or self.long_factor or self.factor_set != "by_length":
                raise KvlabError(
                    "Only LongRoPE has short and long factors, and rope_scaling.kind is "
                    f"{self.kind}. Leave them out."
                )
        elif not 0 < len(self.short_factor) == len(self.long_factor) or self.original_context < 2:
            raise KvlabError(
                "LongRoPE needs rope_scaling.short_factor and long_factor, each with a number for "
                "every rotated pair, and an original_context above 1."
            )

    @property
    def switch_length(self) -> int | None:
        """The longest sequence with LongRoPE's short factors, if the length chooses the set."""
        switches = self.factor_set == "by_length" and self.short_factor != self.long_factor
        return self.original_context if switches else None

    def for_length(self, length: int) -> RopeScaling:
        """Returns the settings with only the factors that a sequence of this length takes."""
        if self.switch_length is None:
            return self
        is_long = length > self.switch_length
        return dataclasses.replace(self, factor_set="long" if is_long else "short")

    @property
    def fixed_factors(self) -> tuple[float, ...]:
        """The one set of LongRoPE's factors that is in use. Refuses if the length chooses it."""
        if self.switch_length:
            raise KvlabError(
                "This needs fixed RoPE frequencies, and LongRoPE changes them past "
                f"{self.switch_length:,} tokens. {FIX_FACTORS}"
            )
        return self.long_factor if self.factor_set == "long" else self.short_factor

    def yarn_gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        """The factor by which YaRN or LongRoPE multiplies the rotated channels."""
        if self.attention_factor:
            return self.attention_factor
        if self.kind == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), self.original_context))
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1.0)


@dataclasses.dataclass(frozen=True)
class Rope:
    """The RoPE settings that one attention layer uses."""

    base: float
    share: float = 1.0  # the leading share of a vector's channels that is rotated
    scaling: RopeScaling = dataclasses.field(default_factory=RopeScaling)
    # For a converted model: the original head's width, and the index of each pair's frequency.
    borrowed: tuple[int, tuple[int, ...]] | None = None

    def rotated(self, width: int) -> int:
        """Returns how many of a vector's `width` channels are rotated."""
        return width if self.borrowed else int(width * self.share) // 2 * 2

    def for_length(self, length: int) -> Rope:
        """Returns the RoPE of a sequence of this length. Only LongRoPE depends on it."""
        return dataclasses.replace(self, scaling=self.scaling.for_length(length))

    def check_factors(self, width: int) -> None:
        """Refuses LongRoPE's factors if they are not one for each pair that a vector rotates."""
        count, pairs = len(self.scaling.short_factor), self.rotated(width) // 2
        if self.scaling.kind == "longrope" and count != pairs:
            raise KvlabError(
                f"LongRoPE has {count} factors, and a key of width {width} has {pairs} rotated "
                "pairs. Give rope_scaling.short_factor and long_factor one for each pair."
            )


@config_class
class GQAConfig:
    """Settings of grouped-query attention (GQA)."""

    num_kv_heads: Count = 2  # each is shared by a group of query heads

    def check(self, layer: AttentionConfig) -> None:
        _check_divides("gqa.num_kv_heads", self.num_kv_heads, "num_heads", layer.num_heads)


@config_class
class MLAConfig:
    """Settings of multi-head latent attention (MLA), which caches one low-rank latent per token."""

    latent: Count = 32  # the width of the cached latent
    rope_dim: CountOrZero = 16  # width of the key that heads share, kept even without RoPE
    value_dim: Count | None = None  # the width of a head's value; None: head_dim
    query_latent: Count | None = None  # the queries' rank; None: they are not low-rank
    latent_epsilon: Positive = 1e-6  # of the KV and query latents' norms
    latent_norm: bool = True  # whether the latent is normalised, which a converted model's is not
    query_bias: bool = False  # whether queries have a bias, as a converted model's may
    # For a converted model: each rotated pair's index in the original head.
    rope_pairs: tuple[CountOrZero, ...] = ()

    def check(self, layer: AttentionConfig) -> None:
        layer.check_rotatable("mla.rope_dim", self.rope_dim)
        layer.check_norm_by_head("MLA")
        pairs = (layer.rope.rotated(layer.head_dim) if layer.rope else layer.head_dim) // 2
        if self.rope_pairs and (
            2 * len(self.rope_pairs) != self.rope_dim or max(self.rope_pairs) >= pairs
        ):
            raise KvlabError(
                f"mla.rope_pairs must list {self.rope_dim // 2} of a head's {pairs} rotated pairs, "
                "counted from 0. Correct it, or leave it out."
            )


@config_class
class LRKVConfig:
    """Settings of low-rank KV attention (LRKV): shared keys and values, plus per-head residuals."""

    # The rank of a head's key residual: one for all layers, or one per layer.
    key_rank: CountOrZero | tuple[CountOrZero, ...] = 8
    value_rank: CountOrZero | tuple[CountOrZero, ...] = 8  # the same, for values
    num_kv_heads: Count | None = None  # the number of residuals; None: one per head
    # Under RoPE, "rebuild" rebuilds and rotates whole keys, as the paper's model needs. "factored"
    # rotates each factor, which is faster and needs an even key rank.
    rotary: Literal["rebuild", "factored"] = "rebuild"
    residual_bias: bool = False  # for a converted model whose heads had biases of their own
    whole_keys: bool = False  # caches keys as GQA does, so that key_rank and rotary do not apply

    def check(self, layer: AttentionConfig) -> None:
        _check_divides("lrkv.num_kv_heads", self.num_kv_heads or 1, "num_heads", layer.num_heads)
        key_rank, value_rank = layer.lrkv_ranks
        if max(key_rank, value_rank) > layer.head_dim:
            raise KvlabError(
                f"lrkv.key_rank and lrkv.value_rank must be at most head_dim = {layer.head_dim}, "
                f"but layer {layer.index} has {key_rank} and {value_rank}."
            )
        if self.rotary == "factored":
            layer.check_rotatable("lrkv.key_rank", key_rank)
            if layer.rope and key_rank:
                layer.rope.check_factors(key_rank)
        if not self.whole_keys:
            layer.check_norm_by_head("LRKV without lrkv.whole_keys")


@config_class
class DeltaConfig:
    """Settings of the linear attention variants, Gated DeltaNet and Kimi Delta Attention."""

    num_key_heads: Count | None = None  # None: num_heads
    num_value_heads: Count | None = None  # None: num_key_heads
    key_dim: Count | None = None  # None: head_dim
    value_dim: Count | None = None  # None: head_dim
    conv_width: Annotated[Count, Field(ge=2)] = 4  # the tokens that the short convolution reads
    # The least log decay; None: the softplus gate, which has none.
    gate_bound: Annotated[float, Field(lt=0)] | None = None

    def check(self, layer: AttentionConfig) -> None:
        key_heads = self.num_key_heads or layer.num_heads
        value_heads = self.num_value_heads or key_heads
        _check_divides("delta.num_key_heads", key_heads, "delta.num_value_heads", value_heads)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The settings that one attention layer is built from."""

    index: int
    width: int
    num_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None  # of the attention logits; None: the key's width ** -0.5
    output_gate: bool
    biases: tuple[str, ...]
    qk_norm: bool | Literal["all_heads"]
    norm_epsilon: float
    output_init_scale: float
    dtype: str
    gqa: GQAConfig
    mla: MLAConfig
    lrkv: LRKVConfig
    delta: DeltaConfig
    settings: Any = None  # of a user's variant: an instance of the class that it registered
    window: int | None = None  # the tokens that a query sees, its own included; None: all
    sink_logits: bool = False

    @property
    def lrkv_ranks(self) -> tuple[int, ...]:
        """This layer's LRKV key rank and value rank. Whole keys have no residual, so rank 0."""
        ranks = (0 if self.lrkv.whole_keys else self.lrkv.key_rank, self.lrkv.value_rank)
        return tuple(rank if isinstance(rank, int) else rank[self.index] for rank in ranks)

    def check_rotatable(self, name: str, width: int) -> None:
        """Refuses an odd width if the layer uses RoPE."""
        if self.rope is not None and width % 2:
            raise KvlabError(f"RoPE rotates pairs, so {name} must be even, not {width}.")

    def check_norm_by_head(self, variant: str) -> None:
        """Refuses QK-norm over all heads, for a variant that does not cache whole keys."""
        if self.qk_norm == "all_heads":
            raise KvlabError(
                f"qk_norm = all_heads needs whole keys, which {variant} does not cache. Set "
                "qk_norm to true, or use another variant."
            )

    @property
    def rope_switch(self) -> int | None:
        """The length past which this layer's RoPE changes, if it does."""
        return self.rope.scaling.switch_length if self.rope else None


def _check_divides(name: str, groups: int, total_name: str, total: int) -> None:
    if total % groups:
        divisors = [n for n in range(1, total + 1) if total % n == 0]
        raise KvlabError(
            f"{name} = {groups} does not divide {total_name} = {total}. Choose from {divisors}."
        )
