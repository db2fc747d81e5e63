import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.configs.sections import TrainConfig
from kvlab.data.corpus import Batch
from kvlab.model.ranks import gated, ranks_of, truncated
from kvlab.model.weights import named_arrays
from kvlab.train.loop import Task, Trainer
from kvlab.train.tasks.ranks import search_ranks
from tests.kernels_pallas.support import assert_close
from tests.support import TEXT, forward, random_model, random_tokens, small_config, trainable_config


def test_gating_columns_off_equals_cutting_them_out():
    model, ranks = random_model(small_config(attention="lrkv")), np.array([[0, 5], [3, 1]])
    cut, tokens = truncated(model, ranks), random_tokens(2, 9)
    assert ranks_of(cut.config).tolist() == ranks.tolist()
    off = gated(model, jnp.arange(5) < ranks[..., None])
    assert_close(forward(cut, tokens), forward(off, tokens), 1e-5)


def test_the_search_moves_rank_to_where_columns_are_worth_most():
    """Column c saves worth / (c + 1), so the best ranks are in proportion to the worths."""
    worths, wide = (
        np.array([[1, 4], [2, 1]]),
        small_config(attention="lrkv", lrkv={"key_rank": 16, "value_rank": 16}),
    )
    names = [f"blocks.{i}.attention.{x}.residual.kernel" for i in (0, 1) for x in ("key", "value")]

    def loss(model, batch, remat):
        errors = jnp.stack([(model[name][0, :, 0] - 1) ** 2 / np.arange(1, 17) for name in names])
        total = jnp.sum(worths.reshape(4, 1) * errors)
        return total, {"loss": total, "count": jnp.array(1)}

    def init():
        return {name: jnp.ones((1, 16, 1)) for name in names}

    def batches(start, rows):
        return (Batch(*[np.full((1, 1), step)] * 4) for step in range(1000))

    task = Task("", jax.eval_shape(init), init, loss, batches, lambda *_: [], {}, 1, 1)
    trainer = Trainer(
        task, TrainConfig(steps=400, batch_size=1, learning_rate=1e-5, warmup_steps=0)
    )
    _, ranks = search_ranks(trainer, wide, np.full((2, 2), 6))
    assert ranks.sum() == 24
    assert np.abs(ranks - 3 * worths).max() <= 1


@pytest.mark.slow
def test_training_from_nothing_saves_the_learned_ranks_unpadded_and_resumes(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    config = trainable_config(
        attention="lrkv", match_params=True, lrkv={"key_rank": 3, "value_rank": 3}
    )
    run = kvlab.fit(config, text, learn_ranks=True, out=tmp_path / "run")
    model = kvlab.load(run.out)
    (ranks,) = ranks_of(model.config)
    assert ranks.sum() == 6
    assert ranks.tolist() != [3, 3]
    downs = [
        x.shape[1] for n, x in named_arrays(model).items() if n.endswith("residual.down.kernel")
    ]
    assert downs == [2 * rank for rank in ranks if rank]
    assert kvlab.model_size(model.config) == kvlab.model_size(config)
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4, 5, 6]
    assert (run.out / "ranks.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((run.out / "run.json").read_text())["train.learn_ranks"]
    assert kvlab.fit(config, text, learn_ranks=True, out=run.out).val_loss == run.val_loss
    with pytest.raises(kvlab.KvlabError, match="is a stage of a run"):
        kvlab.load(run.out / "rank-search")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "with --attention lrkv"),
        ({"attention": "lrkv", "train.steps": 1}, "--steps of at least 2"),
        ({"attention": "lrkv", "lrkv.rotary": "factored"}, "Use the rebuild form"),
    ],
)
def test_ranks_that_cannot_be_learned_are_refused(tmp_path, changes, message):
    (text := tmp_path / "text.txt").write_text(TEXT)
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.fit(trainable_config(**changes), text, learn_ranks=True)
