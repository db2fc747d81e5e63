"""The config of a model and of its training."""

from typing import Literal

from pydantic.dataclasses import dataclass

from kvlab.configs import names
from kvlab.configs.attention import AttentionConfig, DeltaConfig, GQAConfig, LRKVConfig, MLAConfig
from kvlab.configs.fields import RULES, Count, Positive
from kvlab.configs.sampling import SamplingConfig
from kvlab.configs.training import DataConfig, TrainConfig
from kvlab.errors import KvlabError


@dataclass(frozen=True, kw_only=True, config=RULES)
class Config:
    """Frozen and checked. Change it with `dataclasses.replace`, or in YAML."""

    attention: str | tuple[str, ...] = "mha"  # a variant, a hybrid, or a pattern of layers
    vocab_size: Count = 257
    context: Count = 128  # the training length, and the size of a learned position table
    num_layers: Count = 4
    width: Count = 128
    num_heads: Count = 4
    head_dim: Count = 32
    mlp: Literal["gelu", "swiglu"] = "gelu"
    mlp_width: Count = 512
    match_params: bool = False  # resizes each MLP so that its layer is as large as with MHA
    positions: Literal["auto", "rope", "learned", "none"] = "auto"
    rope_base: Positive = 10_000.0
    qk_norm: bool = False
    norm_epsilon: Positive = 1e-6
    tie_embeddings: bool = True
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    gqa: GQAConfig = GQAConfig()
    mla: MLAConfig = MLAConfig()
    lrkv: LRKVConfig = LRKVConfig()
    delta: DeltaConfig = DeltaConfig()
    sampling: SamplingConfig = SamplingConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()

    def __post_init__(self) -> None:
        for side, ranks in (("key", self.lrkv.key_rank), ("value", self.lrkv.value_rank)):
            if isinstance(ranks, tuple) and len(ranks) != self.num_layers:
                raise KvlabError(
                    f"lrkv.{side}_rank lists {len(ranks)} ranks for {self.num_layers} layers. "
                    "Give one number, or one for each layer."
                )
        # Only settings in use are checked: a model without GQA may have any number of heads.
        sections: dict[str, GQAConfig | MLAConfig | LRKVConfig | DeltaConfig]
        sections = {"gqa": self.gqa, "mla": self.mla, "lrkv": self.lrkv}
        sections |= {"gdn": self.delta, "kda": self.delta}
        for index, variant in enumerate(self.layer_variants):
            layer = self.layer(index, "float32")
            layer.check_rotatable("head_dim", self.head_dim)
            if variant in sections:
                sections[variant].check(layer)

    @property
    def layer_variants(self) -> tuple[str, ...]:
        return names.layer_variants(self.attention, self.num_layers)

    @property
    def position_kind(self) -> str:
        """`auto` is RoPE, except that the named hybrids leave order to their linear layers."""
        if self.positions != "auto":
            return self.positions
        return "none" if self.attention in names.HYBRIDS else "rope"

    def layer(self, index: int, dtype: str) -> AttentionConfig:
        return AttentionConfig(
            index=index,
            width=self.width,
            num_heads=self.num_heads,
            head_dim=self.head_dim,
            rope_base=self.rope_base if self.position_kind == "rope" else None,
            qk_norm=self.qk_norm,
            norm_epsilon=self.norm_epsilon,
            output_init_scale=(2 * self.num_layers) ** -0.5,
            dtype=dtype,
            gqa=self.gqa,
            mla=self.mla,
            lrkv=self.lrkv,
            delta=self.delta,
        )
