"""What earlier releases wrote. The fixtures stay for good: add new ones, and never change these."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import kvlab
from kvlab.retention.policies.predictor import load_predictor
from tests.support import assert_same_arrays

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"  # as release 260ca8f wrote them
FORMAT_2 = FORMAT_1.with_name("format-2")  # and f24c7d4
FORMAT_3 = FORMAT_1.with_name("format-3")  # and the release after that


def test_a_format_1_run_gives_the_loss_that_it_gave_when_written():
    model = kvlab.load(FORMAT_1 / "run", "float32")
    assert model.config == kvlab.read_config(FORMAT_1 / "config.yaml")
    assert kvlab.perplexity(model, FORMAT_1 / "text.txt").loss == pytest.approx(5.833448, abs=1e-4)


@pytest.mark.slow
def test_a_format_1_run_resumes_from_step_3_to_where_it_once_ended(tmp_path):
    out = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    first_rows = (out / "metrics.jsonl").read_text().splitlines()[:3]
    run = kvlab.fit(FORMAT_1 / "config.yaml", FORMAT_1 / "text.txt", out=out)
    assert run.val_loss == pytest.approx(5.658629, abs=1e-3)
    assert (out / "metrics.jsonl").read_text().splitlines()[:3] == first_rows


def test_a_format_2_checkpoint_holds_the_weights_that_it_was_saved_from():
    """It is format 1's mixture, loaded and saved again."""
    expected = kvlab.load(FORMAT_1 / "routes" / "mixture", "float32")
    assert_same_arrays(kvlab.load(FORMAT_2 / "mixture", "float32"), expected)


def test_a_format_1_predictor_fits_its_model_and_rates_as_when_written():
    predictor = load_predictor(FORMAT_1 / "predictor")
    model = kvlab.load(FORMAT_1 / "run", "float32")
    assert (predictor.model, predictor.answer_marker) == (model.fingerprint(), "####")
    assert predictor(np.ones(model.config.width)) == pytest.approx(0.586091, abs=1e-5)


def test_a_format_1_route_trace_replays_as_when_written():
    (run,) = kvlab.replay_routes(FORMAT_1 / "routes/trace.safetensors", 2, expert_policy="lru").runs
    assert (run.hit_ratio, run.bytes_moved) == (pytest.approx(2 / 3), 4608)


def test_a_format_1_route_predictor_fits_its_model_and_predicts_as_when_written(tmp_path):
    """Its weights are a repeating pattern, so that they pack small."""
    folder = shutil.copytree(FORMAT_1 / "routes", tmp_path / "routes")
    weights = gzip.decompress((folder / "route-predictor.safetensors.gz").read_bytes())
    (folder / "route-predictor.safetensors").write_bytes(weights)
    options = {"route_predictor": folder, "max_new_tokens": 1}
    (row,) = kvlab.record_routes(folder / "mixture", ["Line 1"], **options).trace.sequences
    np.testing.assert_allclose(row.chances[-1, 1], [0.45589, 0.45549, 0.46981, 0.4614], atol=1e-4)


@pytest.mark.slow
def test_a_format_2_run_resumes_from_step_2_to_where_it_once_ended(tmp_path):
    out = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    run = kvlab.fit(FORMAT_2 / "run.yaml", FORMAT_1 / "text.txt", out=out)
    assert run.val_loss == pytest.approx(5.791893, abs=1e-4)
    assert not list(out.glob("checkpoints/damaged-*"))


def test_a_format_2_compression_gives_its_stored_result(tmp_path, monkeypatch):
    out = shutil.copytree(FORMAT_2 / "compressed", tmp_path / "out")
    monkeypatch.setattr("kvlab.compression.pipeline.Calibration", None)  # nothing is made again
    source, text = FORMAT_2 / "run/checkpoints/2", FORMAT_1 / "text.txt"
    result = kvlab.compress(source, text, cache_ratio=0.75, calibration_tokens=64, out=out)
    assert (result.method, result.kl) == ("lrkv", 0.00552210807800293)
    assert result.model.fingerprint() == "07b8e828a4360ce3"


def test_a_format_3_checkpoint_holds_the_codes_of_the_weights_that_it_rounded():
    expected = kvlab.load(FORMAT_3 / "lora/base", weight_dtype="int4")
    assert_same_arrays(model := kvlab.load(FORMAT_3 / "packed"), expected)
    assert kvlab.perplexity(model, FORMAT_1 / "text.txt").loss == pytest.approx(9.518186, abs=1e-4)


@pytest.mark.slow
def test_a_format_3_adapter_resumes_from_step_2_to_where_it_once_ended(tmp_path):
    out, text = shutil.copytree(FORMAT_3 / "lora", tmp_path / "lora"), FORMAT_1 / "text.txt"
    assert kvlab.perplexity(kvlab.load(out), text).loss == pytest.approx(9.271688, abs=1e-4)
    options = {"lora_rank": 2, "steps": 4, "batch_size": 2, "checkpoint_every": 2}
    options |= {"settings": {"train.learning_rate": 0.02}}
    run = kvlab.fit(model=kvlab.load(out / "base"), data=text, out=out, **options)
    assert run.val_loss == pytest.approx(9.738671, abs=1e-4)
    assert not list(out.glob("checkpoints/damaged-*"))


@pytest.mark.slow
def test_a_scorer_with_a_summary_gives_the_loss_that_it_gave_when_written():
    """Without its summary the loss is 9.6367."""
    policy = kvlab.Learned(budget=24, predictor=FORMAT_3 / "scorer")
    result = kvlab.perplexity(FORMAT_3 / "lora/base", FORMAT_1 / "text.txt", policy=policy)
    assert result.loss == pytest.approx(9.635293, abs=1e-4)
