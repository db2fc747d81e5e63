"""The config of a model and of its training."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvlab.configs import variants
from kvlab.configs.attention import (
    AttentionConfig,
    DeltaConfig,
    GQAConfig,
    LRKVConfig,
    MLAConfig,
    Rope,
    RopeScaling,
)
from kvlab.configs.fields import Count, CountOrZero, Positive, config_class
from kvlab.configs.sections import DataConfig, MoEConfig, SamplingConfig, TrainConfig
from kvlab.errors import KvlabError
from kvlab.report import display

_VariantSettings = Annotated[tuple[tuple[str, Any], ...], BeforeValidator(variants.normalised)]
_SECTION_OF_VARIANT = {"gqa": "gqa", "mla": "mla", "lrkv": "lrkv", "gdn": "delta", "kda": "delta"}
_ALWAYS_SHOWN = ("attention", "context", "num_layers", "width", "num_heads", "head_dim")


@config_class
class Config:
    """A model's architecture, with its sampling, data and training settings.

    A config is frozen and validated. Change one with `dataclasses.replace`, or in YAML.
    """

    # A variant such as "gqa", a hybrid such as "kimi-linear", or a pattern that repeats through the
    # layers.
    attention: str | tuple[str, ...] = "mha"
    vocab_size: Count = 257  # the number of token ids
    context: Count = 128  # the training length
    max_positions: Count | None = None  # the longest supported sequence; None: context
    num_layers: Count = 4
    width: Count = 128  # the residual stream's
    num_heads: Count = 4  # query heads in each layer
    head_dim: Count = 32  # the width of each head
    mlp: Literal["gelu", "swiglu", "geglu"] = "gelu"  # the feed-forward layers' activation
    mlp_width: Count = 512  # their hidden width
    match_params: bool = False  # resizes each MLP so that its layer is as large as with MHA
    layer_mlp_widths: tuple[Count, ...] = ()  # one for each layer, instead of the two above
    # "auto" is RoPE, or none in the named hybrids.
    positions: Literal["auto", "rope", "learned", "none"] = "auto"
    rope_base: Positive = 10_000.0  # the base of RoPE's frequencies
    rope_share: Annotated[Positive, Field(le=1)] = 1.0  # the share of channels that is rotated
    layers_without_rope: tuple[CountOrZero, ...] = ()  # layers that do not rotate, counted from 0
    # The layers that have a sliding window, counted from 0.
    window_layers: tuple[CountOrZero, ...] | Literal["all"] = ()
    window_size: Count = 32  # the tokens that a query sees in those layers, its own included
    # A RoPE base for those layers, which then are not scaled.
    window_rope_base: Annotated[Positive, Field(gt=1)] | None = None
    sink_logits: bool = False  # a learned logit in each head's softmax, which has no value
    # Normalises queries and keys: each head by itself, or "all_heads" together.
    qk_norm: bool | Literal["all_heads"] = False
    attention_gate: bool = False  # a sigmoid gate on the heads of softmax layers
    attention_scale: Positive | None = None  # of the logits; None: `key width ** -0.5`
    embedding_scale: Positive = 1.0  # multiplies the embeddings
    residual_scale: Positive = 1.0  # multiplies what attention and the MLP add to the stream
    logit_divisor: Positive = 1.0  # divides the output logits
    # Which projections have biases. Linear attention has none.
    biases: tuple[Literal["qkv", "output", "mlp"], ...] = ()
    norm: Literal["rms", "layer"] = "rms"  # RMSNorm or LayerNorm
    pre_norms: bool = True  # normalises the inputs of attention and the MLP
    post_norms: bool = False  # normalises their outputs
    norm_epsilon: Positive = 1e-6
    tie_embeddings: bool = True  # whether the output head shares the embeddings
    # What the model computes in. "auto" is bfloat16 on a device with hardware for it, and otherwise
    # float32. Logits, rotary angles, routers and linear attention's state are always float32.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    rope_scaling: RopeScaling = RopeScaling()
    moe: MoEConfig = MoEConfig()
    gqa: GQAConfig = GQAConfig()
    mla: MLAConfig = MLAConfig()
    lrkv: LRKVConfig = LRKVConfig()
    delta: DeltaConfig = DeltaConfig()
    sampling: SamplingConfig = SamplingConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    variants: _VariantSettings = ()  # the settings of users' variants, given as {name: settings}

    def __post_init__(self) -> None:
        for side, ranks in (("key", self.lrkv.key_rank), ("value", self.lrkv.value_rank)):
            if isinstance(ranks, tuple) and len(ranks) != self.num_layers:
                raise KvlabError(
                    f"lrkv.{side}_rank lists {len(ranks)} ranks for {self.num_layers} layers. "
                    "Give one number, or one for each layer."
                )
        if len(self.layer_mlp_widths) not in (0, self.num_layers):
            raise KvlabError(f"layer_mlp_widths must list {self.num_layers} widths, or none.")
        if self.position_kind == "learned" and self.context > self.position_limit:
            raise KvlabError(
                f"context = {self.context} is past the {self.position_limit} learned positions "
                "(max_positions). Lower it."
            )
        if self.rope_base <= 1:
            raise KvlabError(f"rope_base must be above 1, not {self.rope_base}.")
        if max(self.moe.dense_layers, default=0) >= self.num_layers:
            raise KvlabError(f"moe.dense_layers counts from 0 to {self.num_layers - 1}.")
        if any(index >= self.num_layers for index in self.windowed_layers):
            raise KvlabError(f"window_layers counts from 0 to {self.num_layers - 1}.")
        if max(self.layers_without_rope, default=0) >= self.num_layers:
            raise KvlabError(f"layers_without_rope counts from 0 to {self.num_layers - 1}.")
        # Only settings in use are checked: a model without GQA may have any number of heads.
        for index, variant in enumerate(self.layer_variants):
            layer = self.layer(index, "float32")
            layer.check_rotatable("head_dim", self.head_dim)
            has_own_width = variant == "mla" and not self.mla.rope_pairs
            rotated = self.mla.rope_dim if has_own_width else self.head_dim
            if layer.rope and rotated and variant not in ("gdn", "kda"):
                layer.rope.check_factors(rotated)
            if variant in _SECTION_OF_VARIANT:
                getattr(self, _SECTION_OF_VARIANT[variant]).check(layer)

    def _repr_html_(self) -> str:
        """Returns an HTML table of the model's shape and of every setting not at its default."""
        defaults, rows = dataclasses.asdict(Config()), []
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, dict):
                rows += [(f"{name}.{x}", y) for x, y in value.items() if y != defaults[name][x]]
            elif name == "variants":
                rows += [(f"{section}.{x}", y) for section, own in value for x, y in own.items()]
            elif value != defaults[name] or name in _ALWAYS_SHOWN:
                rows.append((name, value))
        return display.table(rows, ("Setting", "Value"))

    @property
    def layer_variants(self) -> tuple[str, ...]:
        """The name of each layer's attention variant."""
        return variants.layer_variants(self.attention, self.num_layers)

    @property
    def windowed_layers(self) -> tuple[int, ...]:
        """The indices of the layers that have a sliding window. "all" omits linear attention."""
        if self.window_layers == "all":
            return tuple(i for i, x in enumerate(self.layer_variants) if x not in ("gdn", "kda"))
        if variants.is_local_global(self.attention) and not self.window_layers:
            layers = range(self.num_layers)
            return tuple(i for i in layers if not variants.is_global(i, self.num_layers))
        return tuple(sorted(set(self.window_layers)))

    @property
    def position_kind(self) -> str:
        """The position encoding in use. `auto` means RoPE, or none in the named hybrids.

        A hybrid's linear attention layers already encode the order of the tokens.
        """
        if self.positions != "auto":
            return self.positions
        return "none" if self.attention in variants.HYBRIDS else "rope"

    @property
    def position_limit(self) -> int:
        """The longest sequence that the model is made for. Only learned positions enforce it."""
        return self.max_positions or self.context

    @property
    def usable_context(self) -> int:
        """The position limit, extended by YaRN, which Qwen's configs leave out of theirs."""
        scaling = self.rope_scaling
        if scaling.factor_set == "short":
            return min(self.position_limit, scaling.original_context)
        extended = int(scaling.original_context * scaling.factor) if scaling.kind == "yarn" else 0
        return max(self.position_limit, extended)

    @property
    def lrkv_ranks(self) -> dict[str, list[int]]:
        """Every layer's LRKV key and value rank, or 0 for other variants. Empty without LRKV."""
        used = [variant == "lrkv" for variant in self.layer_variants]
        ranks = [self.layer(i, "float32").lrkv_ranks if x else (0, 0) for i, x in enumerate(used)]
        keys, values = map(list, zip(*ranks, strict=True))
        return {"key_rank": keys, "value_rank": values} if any(used) else {}

    def settings_of(self, variant: str) -> Any:
        """Returns the settings of a user's variant, or None if it registered none."""
        section = variants.section_of(variant)
        if section not in variants.SECTIONS:
            return None
        return variants.build(section, dict(self.variants).get(section, {}))

    def layer(self, index: int, dtype: str) -> AttentionConfig:
        """Returns the config of the attention layer at `index`."""
        rope = Rope(self.rope_base, self.rope_share, self.rope_scaling)
        window = self.window_size if index in self.windowed_layers else None
        if window and self.window_rope_base:
            rope = Rope(self.window_rope_base, self.rope_share)
        has_rope = self.position_kind == "rope" and index not in self.layers_without_rope
        return AttentionConfig(
            index=index,
            width=self.width,
            num_heads=self.num_heads,
            head_dim=self.head_dim,
            rope=rope if has_rope else None,
            scale=self.attention_scale,
            output_gate=self.attention_gate,
            biases=self.biases,
            qk_norm=self.qk_norm,
            norm_epsilon=self.norm_epsilon,
            output_init_scale=(2 * self.num_layers) ** -0.5,
            dtype=dtype,
            gqa=self.gqa,
            mla=self.mla,
            lrkv=self.lrkv,
            delta=self.delta,
            settings=self.settings_of(self.layer_variants[index]),
            window=window,
            sink_logits=self.sink_logits,
        )
