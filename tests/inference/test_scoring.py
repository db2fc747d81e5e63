"""Scoring known tokens a layer at a time, against a decode step for each."""

import jax
import numpy as np
import pytest

import kvlab
from kvlab.inference import scoring
from kvlab.inference.engine import Engine
from kvlab.inference.step import steps_by_layer
from kvlab.retention.policies.scorer import save_scorer
from tests.retention.test_summary import with_summary
from tests.support import random_model, random_tokens, small_config

pytestmark = pytest.mark.slow

HYBRID = {"attention": ["gqa", "gdn", "gqa"], "num_layers": 3, "window_layers": [0]}


@pytest.mark.parametrize("name", ["learned", "snapkv"])
def test_going_by_layer_equals_going_by_token(name, tmp_path, monkeypatch):
    if name == "learned":
        model = random_model(small_config(attention="gqa"))
        save_scorer(with_summary(model, [[0, 5], [1, 2]]), tmp_path)
        engine = Engine.of(model, policy=kvlab.Learned(budget=16, predictor=tmp_path))
    else:
        model = random_model(small_config(**HYBRID, window_size=7))
        engine = Engine.of(model, policy=kvlab.SnapKV(budget=16, interval=5))
    assert steps_by_layer(engine.spec)
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", 16)
    targets, counts = random_tokens(3, 40), np.array([40, 1, 23])
    arguments = engine, [targets[0, :3], targets[1, :9], targets[2, :1]], targets, counts
    found, usage = scoring.decode_and_score(*arguments)
    monkeypatch.setattr(scoring, "steps_by_layer", lambda _: False)
    expected, same_usage = scoring.decode_and_score(*arguments)
    assert usage == same_usage
    assert (np.asarray(found.scores.log_probability) != 0).sum(axis=1).tolist() == [*counts]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3), found, expected)
