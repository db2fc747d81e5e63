"""The config's sections for mixtures of experts, sampling, data and training."""

import math
from typing import Annotated, Literal

from pydantic import Field

from kvlab.configs.fields import Count, CountOrZero, Fraction, NonNegative, Positive, config_class
from kvlab.errors import KvlabError

_Token = Annotated[CountOrZero, Field(lt=2**31)]


@config_class
class MoEConfig:
    """Settings of the mixture-of-experts (MoE) layers and their router."""

    num_experts: CountOrZero = 0  # 0: every layer has a plain MLP
    top_k: Count = 2  # experts for each token
    width: Count = 128  # the hidden width of one expert
    dense_layers: tuple[CountOrZero, ...] = ()  # these keep a plain MLP; counted from 0
    # With "sigmoid", a bias affects which experts are chosen but not their weights. Training does
    # not update it.
    router: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # whether a token's weights sum to 1, before `scale`
    scale: Positive = 1.0  # multiplies a token's expert weights
    num_groups: Count = 1  # a token chooses among the experts of its `top_groups` best groups
    top_groups: Count = 1  # how many groups that is
    shared_width: CountOrZero = 0  # of the shared expert, which every token passes through
    shared_gate: bool = False  # whether a sigmoid gates the shared expert
    biases: bool = False  # whether the router and the routed experts have biases
    # "clamped" is gpt-oss's `(up + 1) * gate * sigmoid(alpha * gate)`.
    activation: Literal["swiglu", "clamped"] = "swiglu"
    limit: Positive = 7.0  # under "clamped", gate is at most this, and up within ±this
    alpha: Positive = 1.702  # for "clamped"
    # The weight of the load-balancing loss, which is 1 when all experts are used equally.
    balance_weight: NonNegative = 0.01

    def __post_init__(self) -> None:
        if not self.num_experts:
            return
        if self.num_experts % self.num_groups or self.top_groups > self.num_groups:
            raise KvlabError(
                f"moe.num_groups = {self.num_groups} must divide moe.num_experts = "
                f"{self.num_experts}, and be at least moe.top_groups = {self.top_groups}."
            )
        if self.top_k > (eligible := self.num_experts // self.num_groups * self.top_groups):
            raise KvlabError(
                f"moe.top_k = {self.top_k} is more than the {eligible} experts that a token can "
                "choose from. Lower it."
            )

    def is_sparse(self, layer: int) -> bool:
        """Returns whether a layer has experts rather than a dense MLP."""
        return self.num_experts > 0 and layer not in self.dense_layers


@config_class
class SamplingConfig:
    """The sampling settings that generation uses unless a call overrides them."""

    temperature: NonNegative = 0.0  # 0: greedy
    top_k: CountOrZero = 0  # 0: no limit
    top_p: Annotated[Positive, Field(le=1)] = 1.0  # 1: no limit
    repetition_penalty: Positive = 1.0  # 1: none
    stop_tokens: tuple[CountOrZero, ...] = ()  # if empty, the tokenizer's EOS token
    # Drops tokens below this share of the largest probability.
    min_p: Annotated[NonNegative, Field(le=1)] = 0.0
    suppress_tokens: tuple[_Token, ...] = ()  # never sampled
    begin_suppress_tokens: tuple[_Token, ...] = ()  # never sampled as the first new token
    min_new_tokens: Annotated[CountOrZero, Field(lt=2**31)] = 0  # before any stop token
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()  # texts that end an answer
    # A checkpoint's settings that kvlab cannot apply, as KEY=JSON. Generation refuses them.
    unsupported: tuple[Annotated[str, Field(pattern=r"^\w+=")], ...] = ()

    def plain(self) -> "SamplingConfig":
        """Returns only the temperature, top-k, top-p, repetition penalty and stop tokens."""
        kept = ("temperature", "top_k", "top_p", "repetition_penalty", "stop_tokens")
        return SamplingConfig(**{name: getattr(self, name) for name in kept})


@config_class
class DataConfig:
    """Settings for reading, tokenising and splitting a corpus."""

    tokenizer: str = "bytes"  # "bytes", a hub name, a folder or a tokenizer.json
    text_field: str = "text"  # of JSONL and TFDS records
    encoding: str = "utf-8"  # of text files without a byte-order mark
    split: str = "train"  # of a TFDS dataset
    tfds_dir: str | None = None  # None: TFDS_DATA_DIR, or ~/tensorflow_datasets
    # The share of the documents that is held out. With too few documents, the end of each is held
    # out.
    val_share: Annotated[Positive, Field(le=0.5)] = 0.05
    weights: tuple[Positive, ...] = ()  # each --data's share of the rows; empty: by size
    skip_long_chats: bool = False  # leaves out chats longer than `context`, instead of refusing


@config_class
class TrainConfig:
    """Settings of the optimiser, the learning-rate schedule, logging and checkpoints."""

    steps: Count = 1000  # optimiser steps
    batch_size: Count = 16  # rows per optimiser step
    microbatch_size: Count | None = None  # the most rows that a device takes at once
    remat: bool = False  # saves memory by recomputing activations in the backward pass
    scan: bool | None = None  # compiles consecutive equal layers once; None: from 12 layers on
    optimizer: Literal["adamw", "muon"] = "adamw"  # Muon trains only the projection matrices
    learning_rate: Positive = 1e-3  # AdamW's, which with Muon trains all but the matrices
    muon_learning_rate: Positive = 0.02  # Muon's
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    weight_decay: NonNegative = 0.01  # vectors get none
    clip_norm: Positive | None = 1.0  # the largest gradient norm; None: no clipping
    warmup_steps: CountOrZero = 100  # at most half of the run
    # "wsd" is constant, then linear, so that a finished run can train further.
    decay: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    # The last share of the steps, in which "wsd" decays.
    decay_share: Annotated[Positive, Field(le=0.5)] = 0.2
    final_rate_share: Fraction = 0.1  # the last learning rate, over the peak
    learn_ranks: bool = False  # moves LRKV's ranks between layers in the first half of the run
    log_every: Count = 10  # in steps
    val_every: Count = 500  # in steps
    val_tokens: Count = 1_000_000  # the most tokens that a validation scores
    checkpoint_every: Count = 500  # in steps
    keep_checkpoints: Count = 2  # how many of the latest stay
    peak_tflops: Positive | None = None  # per device, for model FLOPs utilisation; None: look up

    @property
    def warmup(self) -> int:
        return min(self.warmup_steps, self.steps // 2)

    @property
    def last_stable_step(self) -> int | None:
        """The step after which a warm-up, stable, decay (wsd) schedule begins to decay."""
        decaying = math.ceil(self.decay_share * self.steps)
        return self.steps - decaying if self.decay == "wsd" else None

    def microbatches(self, shards: int) -> int:
        """Returns the number of gradient accumulation steps for a batch split `shards` ways."""
        rows = self.batch_size // shards
        max_rows = self.microbatch_size or rows
        return next(n for n in range(1, rows + 1) if rows % n == 0 and rows // n <= max_rows)
