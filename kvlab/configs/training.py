"""The settings of a training run's data, optimiser and schedule."""

import math
from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from kvlab.configs.fields import RULES, Count, CountOrZero, Fraction, NonNegative, Positive


@dataclass(frozen=True, kw_only=True, config=RULES)
class DataConfig:
    """Settings for reading, tokenising and splitting a corpus."""

    tokenizer: str = "bytes"  # or a hub name, a folder or a tokenizer.json
    text_field: str = "text"  # of JSONL and TFDS records
    encoding: str = "utf-8"  # of text files without a byte-order mark
    split: str = "train"  # of a TFDS dataset
    tfds_dir: str | None = None  # None: TFDS_DATA_DIR, or ~/tensorflow_datasets
    val_share: Annotated[Positive, Field(le=0.5)] = 0.05
    weights: tuple[Positive, ...] = ()  # of the rows that each --data gives; none: by its size
    skip_long_chats: bool = False  # leaves out chats longer than `context`, instead of refusing


@dataclass(frozen=True, kw_only=True, config=RULES)
class TrainConfig:
    """Settings of the optimiser, the learning-rate schedule, logging and checkpoints."""

    steps: Count = 1000
    batch_size: Count = 16  # rows per optimiser step
    microbatch_size: Count | None = None  # the most rows that a device takes at once
    remat: bool = False
    scan: bool | None = None  # compiles each run of equal layers once; None: from 12 layers
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Positive = 1e-3  # AdamW's; with Muon, AdamW trains all but the matrices
    muon_learning_rate: Positive = 0.02
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    weight_decay: NonNegative = 0.01
    clip_norm: Positive | None = 1.0
    warmup_steps: CountOrZero = 100  # at most half of the run
    decay: Literal["cosine", "linear", "constant", "wsd"] = "cosine"  # wsd: constant, then linear
    decay_share: Annotated[Positive, Field(le=0.5)] = 0.2  # of the steps, at the end of wsd
    final_rate_share: Fraction = 0.1
    learn_ranks: bool = False  # moves LRKV's ranks between layers in the first half of the run
    log_every: Count = 10
    val_every: Count = 500
    val_tokens: Count = 1_000_000
    checkpoint_every: Count = 500
    keep_checkpoints: Count = 2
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
        most = self.microbatch_size or rows
        return next(n for n in range(1, rows + 1) if rows % n == 0 and rows // n <= most)
