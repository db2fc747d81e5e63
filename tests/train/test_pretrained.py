import re
import shlex

import pytest

import kvlab
from tests.cli.support import run, run_json
from tests.support import TEXT, assert_same_arrays, files_in, random_model, trainable_config

CONFIG = trainable_config(mlp="swiglu")


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.slow
def test_training_goes_on_from_a_model_and_leaves_it_alone(data, tmp_path):
    model = kvlab.fit(CONFIG, data).model
    kvlab.save(model, tmp_path / "before")
    tuned = kvlab.fit(data=data, model=model, out=tmp_path / "run")
    assert tuned.metrics[0]["loss"] < kvlab.fit(CONFIG, data).metrics[0]["loss"] - 1
    assert_same_arrays(model, kvlab.load(tmp_path / "before", "float32"))
    with pytest.raises(kvlab.KvlabError, match="initial_weights_hash"):
        kvlab.fit(data=data, model=tuned.model, out=tmp_path / "run")


@pytest.mark.slow
def test_export_then_fine_tune_then_score_from_the_command_line(data, tmp_path, capsys):
    saved, hub, tuned = (tmp_path / name for name in ("saved", "hub", "tuned"))
    kvlab.save(random_model(CONFIG), saved)
    assert run_json(capsys, "export", "--model", saved, "--out", hub)["family"] == "llama"
    before = files_in(hub)
    faster = ("--set", "train.learning_rate=0.01", "--steps", 20)
    run_json(capsys, "train", "--model", hub, "--data", data, *faster, "--out", tuned)
    first, exported, last = (
        run_json(capsys, "eval", "perplexity", "--model", model, "--data", data)["perplexity"]
        for model in (saved, hub, tuned)
    )
    assert exported == pytest.approx(first, rel=1e-5)
    assert last < first / 10
    assert files_in(hub) == before


def test_settings_that_do_not_fit_the_weights_are_refused(data):
    with pytest.raises(kvlab.KvlabError, match="do not fit the loaded model"):
        kvlab.fit("tiny", data, model=random_model(CONFIG))
    with pytest.raises(kvlab.KvlabError, match="heads"):
        kvlab.fit(data=data, model=random_model(CONFIG), settings={"num_heads": 4, "head_dim": 4})


@pytest.mark.slow
def test_each_piece_of_a_refused_resumes_advice_works(data, tmp_path, capsys):
    kvlab.write_config(CONFIG, config := tmp_path / "config.yaml")
    train = ("train", config, "--data", data, "--out", tmp_path / "a run")
    first = run_json(capsys, *train)
    refusal = run(capsys, *train, "--seed", 1, status=2).err
    assert run_json(capsys, *train) == first
    advised = shlex.split(re.search("`kvlab (.*)`", refusal)[1])
    filled = [{"DATA": data, "NEW_FOLDER": tmp_path / "more"}.get(x, x) for x in advised]
    more = run_json(capsys, *filled)
    assert more["val_loss"] < first["val_loss"]
    in_python = kvlab.fit(model=tmp_path / "a run", data=data, out=tmp_path / "python")
    assert in_python.val_loss == more["val_loss"]
