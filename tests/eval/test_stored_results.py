"""Opens a frontier, scorers and a comparison that release f24c7d4 stored."""

import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import kvlab
from kvlab.eval import comparison
from kvlab.io import files
from kvlab.retention.policies.scorer import load_scorer

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL, TEXT = FIXTURES / "format-1/run", FIXTURES / "format-1/text.txt"


@pytest.mark.slow
def test_a_frontier_keeps_its_points_and_its_scorer(tmp_path, monkeypatch):
    out = shutil.copytree(FIXTURES / "format-2/frontier", tmp_path / "frontier")
    stored = files.read_log(out / "points.jsonl")
    monkeypatch.setattr("kvlab.eval.frontier.solving.train_policy", None)
    options = {"methods": "int8,h2o+int8,learned+int8", "ratios": [1.5], "speed": False}
    result = kvlab.frontier(MODEL, TEXT, out=out, context=32, max_tokens=64, **options)
    found = [(x.window_kl, x.cache_bytes) for x in (result.full, *result.points)]
    assert found == [(x["kl"], x["cache_bytes"]) for x in stored]
    assert [x.budget for x in result.points] == [None, 11, 12]
    assert all(x.kl_p99 > x.kl for x in result.points)  # which that release did not store


@pytest.mark.slow
def test_the_command_that_trained_a_scorer_gives_it_again(tmp_path):
    out = shutil.copytree(FIXTURES / "format-2/scorer-run", tmp_path / "scorer")
    stored = load_scorer(out)
    kvlab.train_policy(MODEL, TEXT, out=out, context=32, max_tokens=96, epochs=1)
    again = load_scorer(out)
    assert again.summary is stored.summary is None
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), again, stored)


def test_a_comparison_opens_with_its_settings_and_speeds(tmp_path, monkeypatch):
    class OpenedError(Exception):
        """Ends `compare` once it has accepted the folder."""

    def stop(*_):
        raise OpenedError

    out = shutil.copytree(FIXTURES / "format-2/comparison", tmp_path / "comparison")
    speeds = files.read_json(out / "comparison.json")["speeds"]
    monkeypatch.setattr(comparison.TrainingJob, "run", stop)
    settings = {"num_layers": 1, "width": 16, "mlp_width": 16, "head_dim": 8, "context": 16}
    options = {"data": TEXT, "batch_size": 2, "settings": settings | {"train.val_tokens": 32}}
    with pytest.raises(kvlab.KvlabError, match="different run"):
        kvlab.compare("mha", steps=3, out=out, **options)
    with pytest.raises(OpenedError):
        kvlab.compare("mha", steps=2, out=out, **options)
    assert files.read_json(out / "comparison.json")["speeds"] == speeds != {}
