import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.data.corpus import Corpus, load_corpus
from kvlab.model.building import abstract_model
from kvlab.model.size import training_flops
from kvlab.train.loop import mean_loss
from kvlab.train.tasks.language_model import next_token_loss
from tests.support import TEXT, assert_same_arrays, files_in, traces, trainable_config

pytestmark = pytest.mark.xdist_group("training")
CONFIG = trainable_config()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return kvlab.fit(CONFIG, data, out=tmp_path_factory.mktemp("run"))


def change_batches(monkeypatch, change):
    batches = Corpus.train_batches

    def changed(corpus, batch_size, seed, start, rows):
        for step, batch in enumerate(batches(corpus, batch_size, seed, start, rows), start + 1):
            yield change(step, batch)

    monkeypatch.setattr(Corpus, "train_batches", changed)


def test_a_run_logs_its_steps_and_saves_its_model(finished):
    rows = [json.loads(line) for line in (finished.out / "metrics.jsonl").read_text().splitlines()]
    assert rows == finished.metrics
    assert [row["step"] for row in rows if "val_loss" in row] == [3, 6]
    assert rows[-1]["val_loss"] == finished.val_loss < rows[0]["loss"] - 1
    loaded = kvlab.load(finished.out, "float32")
    assert_same_arrays(loaded, finished.model)
    assert loaded.tokenizer.encode("hi").tolist() == [104, 105]


def test_an_interrupted_run_resumes_bit_for_bit(data, finished, tmp_path, monkeypatch):
    def interrupt(step, batch):
        if step == 6:
            raise RuntimeError("power cut")
        return batch

    with monkeypatch.context() as patch:
        change_batches(patch, interrupt)
        with pytest.raises(RuntimeError, match="power cut"):
            kvlab.fit(CONFIG, data, out=tmp_path)
    steps = []
    change_batches(monkeypatch, lambda step, batch: steps.append(step) or batch)
    resumed = kvlab.fit(CONFIG, data, out=tmp_path)
    assert steps[:3] == [4, 5, 6]
    assert_same_arrays(resumed.model, finished.model)
    assert [row["loss"] for row in resumed.metrics] == [row["loss"] for row in finished.metrics]


def test_a_finished_run_is_only_read(data, finished):
    before = files_in(finished.out)
    again = kvlab.fit(CONFIG, data, out=finished.out)
    assert (again.val_loss, files_in(finished.out)) == (finished.val_loss, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention": "mla"}, "attention is 'mha' there and 'mla' here"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"data": __file__}, "data_hash"),
    ],
)
def test_a_folder_with_a_different_run_is_left_alone(data, finished, change, message):
    before = files_in(finished.out)
    with traces() as traced, pytest.raises(kvlab.KvlabError, match=message):
        kvlab.fit(CONFIG, **{"data": data, "out": finished.out} | change)
    assert files_in(finished.out) == before
    assert "train_step" not in traced


def test_a_folder_with_other_files_is_refused(data):
    with pytest.raises(kvlab.KvlabError, match="not a run folder"):
        kvlab.fit(CONFIG, data, out=data.parent)


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    # An id outside the vocabulary gives NaN.
    change_batches(monkeypatch, lambda step, b: b._replace(tokens=b.tokens + 999 * (step == 5)))
    with pytest.raises(kvlab.KvlabError, match=r"step 5: loss is NaN.*step 3 is kept"):
        kvlab.fit(CONFIG, data, out=tmp_path)
    assert jnp.isfinite(kvlab.load(tmp_path).embedding[...]).all()


def test_ten_steps_trace_once_and_write_nothing_without_a_folder(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with traces() as traced:
        kvlab.fit(CONFIG, data, steps=10)
    assert traced.count("train_step") == 1
    assert not list(tmp_path.iterdir())


def test_accumulation_and_remat_change_nothing(data, finished):
    run = kvlab.fit(CONFIG, data, settings={"train": {"microbatch_size": 3, "remat": True}})
    for key in ("loss", "gradient_norm"):
        actual, expected = ([row[key] for row in x.metrics] for x in (run, finished))
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_validation_loss_is_the_same_at_any_batch_size(data, finished):
    batches = load_corpus(data, CONFIG).validation_batches(CONFIG.train.val_tokens, 7)
    ragged = mean_loss(next_token_loss, finished.model, batches)
    assert ragged == pytest.approx(finished.val_loss, rel=1e-6)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: path.unlink()])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's reads
def test_a_damaged_newest_checkpoint_falls_back_and_is_kept(
    data, finished, tmp_path, caplog, damage
):
    out = shutil.copytree(finished.out, tmp_path / "run")
    damage(max(files_in(out / "checkpoints" / "6" / "weights"), key=lambda x: x.stat().st_size))
    with pytest.raises(kvlab.KvlabError, match="weights of step 3"):
        kvlab.load(out)
    assert_same_arrays(kvlab.fit(CONFIG, data, out=out).model, finished.model)
    assert "Falling back to step 3" in caplog.text
    assert len(list(out.glob("checkpoints/damaged-6-*"))) == 1


def test_training_flops_by_hand():
    model = abstract_model(trainable_config(moe={"num_experts": 8, "top_k": 2, "width": 5}))
    weights = 257 * 32 + 4 * 32 * 16 + 32 * 8 + 2 * 3 * 32 * 5
    assert training_flops(model) == 6 * weights + 3 * 2 * (16 + 16) * 16 / 2


@pytest.mark.slow
def test_fit_and_compare_train_on_the_mesh_that_is_set(data, finished, tmp_path):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        run = kvlab.fit(CONFIG, data)
        comparison = kvlab.compare(CONFIG.attention, preset=CONFIG, data=data, out=tmp_path)
        assert jax.sharding.get_mesh() == mesh
    assert run.model.embedding[...].sharding.mesh.axis_names == ("data",)
    assert run.val_loss == pytest.approx(finished.val_loss, rel=1e-5)
    assert comparison.variants[CONFIG.attention].val_loss == run.val_loss
