import json

import jax
import numpy as np
import pytest

import kvlab
from kvlab.eval.perplexity import window_losses
from kvlab.model.decoder import abstract_model
from tests.support import TEXT, forward, random_model, small_config

DOCUMENTS = [TEXT[:75], "x", TEXT[200:233]]  # windows of 32, 32, 11; 1; 32, 1


@pytest.fixture(scope="module")
def model():
    return random_model(small_config(vocab_size=257, num_layers=1, positions="learned"))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in DOCUMENTS))
    return tmp_path


def losses_of(model, window):
    tokens = np.array(list(window.ljust(32).encode()))
    logits = np.float64(forward(model, tokens[None])[0])
    losses = np.log(np.exp(logits).sum(axis=1))[:-1] - logits[np.arange(31), tokens[1:]]
    return losses[: len(window) - 1]


@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({}, [TEXT[:32], TEXT[32:64], TEXT[64:75], TEXT[200:232]]),
        ({"batch_size": 3}, [TEXT[:32], TEXT[32:64], TEXT[64:75], TEXT[200:232]]),
        ({"max_tokens": 80}, [TEXT[:32], TEXT[32:64], TEXT[64:75], TEXT[200:204]]),
    ],
)
def test_windows_by_hand(model, data, options, windows):
    losses = np.concatenate([losses_of(model, window) for window in windows])
    result = kvlab.perplexity(model, data, **options)
    assert result.tokens == len(losses)
    assert result.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-5)


@pytest.mark.parametrize(("context", "message"), [(1, "at least 2"), (33, "learned 32 positions")])
def test_a_window_that_cannot_be_scored_is_refused(model, data, context, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.perplexity(model, data, context=context)


def test_a_windows_logits_are_never_held():
    model = abstract_model(small_config(vocab_size=150_000, num_layers=1))
    compiled = window_losses.lower(
        model, np.zeros((1, 4096), int), jax.numpy.ones(1, int)
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 150_000 * 4 / 6
