"""Softmax and linear attention learn to copy, which nothing can without looking back."""

import numpy as np
import pytest

import kvlab
import tests.plugin  # noqa: F401
from kvlab.configs import io
from kvlab.data.corpus import Batch
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.language_model import next_token_loss

SYMBOLS, LENGTH = 8, 4
CHANCE = np.log(SYMBOLS)


def copy_batches(seed):
    """Random symbols, a separator, and the symbols again. Only the copy is scored."""
    rng = np.random.default_rng(seed)
    while True:
        symbols = rng.integers(SYMBOLS, size=(16, LENGTH), dtype=np.int32)
        rows = np.concatenate([symbols, np.full((16, 1), SYMBOLS, np.int32), symbols], axis=1)
        scored = np.tile(np.arange(2 * LENGTH) >= LENGTH, (16, 1))
        yield Batch(rows[:, :-1], np.ones_like(rows[:, 1:]), rows[:, 1:], scored)


def loss_after_training(attention):
    config = io.from_dict(
        {"attention": attention, "vocab_size": SYMBOLS + 1, "context": 2 * LENGTH}
        | {"num_layers": 1, "width": 32, "mlp_width": 32, "head_dim": 8}
        | {"positions": "learned", "lrkv.key_rank": 2, "lrkv.value_rank": 2}
        | {"mla.latent": 16, "mla.rope_dim": 4, "dtype": "float32"}
        | {"train": {"steps": 300, "learning_rate": 0.02, "warmup_steps": 10}}
    )
    held_out = copy_batches(1)
    task = Task(
        label=attention,
        shapes=None,
        init=lambda: kvlab.build(config),
        loss=next_token_loss,
        train_batches=lambda start, rows: copy_batches(0),
        validation_batches=lambda size, rows: [next(held_out) for _ in range(8)],
        description={},
        tokens_per_row=2 * LENGTH,
        flops_per_token=0,
    )
    return Trainer(task, config.train).run().val_loss


@pytest.mark.parametrize("attention", ["lrkv", "kda"])
@pytest.mark.slow
def test_learns_to_copy(attention):
    assert loss_after_training(attention) < 0.1 * CHANCE


@pytest.mark.slow
def test_a_model_without_attention_stays_at_chance():
    assert loss_after_training("no-attention") > 0.97 * CHANCE
