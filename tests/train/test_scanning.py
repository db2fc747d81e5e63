import jax
import numpy as np
import pytest

import kvlab
import tests.plugin  # noqa: F401
from kvlab.checkpoints.store import Checkpoints
from kvlab.data.corpus import Batch
from kvlab.model.building import abstract_model
from kvlab.model.stacking import relaid, runs_of, stacked_shapes
from kvlab.model.weights import named_arrays
from kvlab.train.tasks.language_model import next_token_loss
from tests.kernels_pallas.support import assert_close
from tests.support import TEXT, random_model, random_tokens, small_config, trainable_config
from tests.train.test_fit import change_batches

pytestmark = pytest.mark.slow

MOE = {"num_experts": 4, "top_k": 2, "width": 12, "dense_layers": [0]}
IDS = np.int32([[1] * 5 + [2] * 4 + [0] * 3, [1] * 12])
BATCH = Batch(random_tokens(2, 12), IDS, random_tokens(2, 12, seed=2), IDS > 0)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_layers": 6}, [(0, 1, 6)]),
        (
            {"num_layers": 11, "attention": "kimi-linear", "moe": MOE},
            [(0, 1, 1), (1, 4, 2), (9, 1, 1), (10, 1, 1)],
        ),
        ({"num_layers": 4, "window_layers": [0, 2]}, [(0, 2, 2)]),
        (
            {"num_layers": 3, "attention": "lrkv", "lrkv.key_rank": [2, 2, 4]},
            [(0, 1, 2), (2, 1, 1)],
        ),
        ({"num_layers": 2, "attention": "tied"}, [(0, 1, 1), (1, 1, 1)]),  # a user's variant
    ],
)
def test_only_equal_layers_share_a_run(changes, expected):
    assert list(runs_of(abstract_model(small_config(**changes)).blocks)) == expected


def test_a_scan_gives_the_loss_and_gradients_of_the_layers_in_turn():
    config = small_config(num_layers=5, attention=["mha", *["gdn", "gqa"] * 2], moe=MOE)
    run = jax.jit(jax.grad(next_token_loss, has_aux=True), static_argnums=2)
    shapes = abstract_model(config)
    expected, sums = run(random_model(config), BATCH, False)
    stacked = relaid(random_model(config), stacked_shapes(shapes), None)
    assert sorted(stacked.blocks) == ["0", "1:5:2", "2:5:2"]
    gradients, found = run(stacked, BATCH, True)
    for name in sums:
        assert_close(found[name], sums[name], 1e-5, name)
    for name, x in named_arrays(relaid(gradients, shapes, None)).items():
        assert_close(x, named_arrays(expected)[name], 1e-4, name)


def test_the_program_does_not_grow_with_the_layers():
    def size(layers):
        model = stacked_shapes(abstract_model(small_config(num_layers=layers)))
        gradient = jax.grad(lambda model: next_token_loss(model, BATCH, True)[0])
        return jax.jit(gradient).lower(model).as_text().count("\n")

    assert size(40) == size(4)


def test_a_scanned_run_saves_what_an_unrolled_one_does_and_resumes_it(tmp_path, monkeypatch):
    (data := tmp_path / "text.txt").write_text(TEXT)
    config = trainable_config(num_layers=2, train={"optimizer": "muon", "weight_decay": 1.0})
    unrolled = kvlab.fit(config, data, out=tmp_path / "unrolled")
    for scans, last in ((False, 5), (True, 7)):  # it stops unrolled, and goes on scanned
        with monkeypatch.context() as patch:
            change_batches(patch, lambda step, batch, last=last: batch if step < last else 1 / 0)
            try:
                run = kvlab.fit(config, data, out=tmp_path / "run", settings={"train.scan": scans})
            except ZeroDivisionError:
                assert Checkpoints(tmp_path / "run").steps() == [3]
    from_the_start = kvlab.fit(config, data, out=tmp_path / "new", settings={"train.scan": True})
    for model in (run.model, kvlab.load(run.out), from_the_start.model):
        for name, x in named_arrays(unrolled.model).items():
            assert_close(named_arrays(model)[name], x, 1e-3, name)
    saved = [Checkpoints(x.out).at(6).description["checksums"] for x in (run, unrolled)]
    assert saved[0]["optimizer"].keys() == saved[1]["optimizer"].keys()
