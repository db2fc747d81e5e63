import jax
import numpy as np
import pytest

from kvlab.configs.sections import SamplingConfig
from kvlab.data.tokenizers import ByteTokenizer
from kvlab.inference.sampling import Sampler, nucleus, sample
from kvlab.inference.text import Transcript

P = np.array([0.15, 0.5, 0.05, 0.3], np.float32)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, P**2),
        ({"temperature": 1, "top_k": 3}, P * [1, 1, 0, 1]),
        ({"temperature": 1, "top_p": 0.6}, P * [0, 1, 0, 1]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 1, "repetition_penalty": 2}, P ** [1, 2, 1, 1]),
        ({"temperature": 0.5, "min_p": 0.2}, P**2 * [0, 1, 0, 1]),
    ],
)
def test_frequencies(settings, weights):
    draws = 20_000
    keys, seen = jax.random.split(jax.random.key(0), draws), np.tile(P == 0.5, (draws, 1))
    draw = jax.jit(sample)
    tokens = draw(
        np.tile(np.log(P), (draws, 1)), keys, seen, Sampler.of(SamplingConfig(**settings))
    )
    expected = np.array(weights) / np.sum(weights)
    found = np.bincount(tokens, minlength=4) / draws
    np.testing.assert_allclose(found, expected, atol=0.012)
    assert not found[expected == 0].any()


def test_a_token_is_suppressed_for_as_long_as_its_setting_says():
    config = SamplingConfig(
        suppress_tokens=(1, 99), begin_suppress_tokens=(0,), stop_tokens=(3,), min_new_tokens=2
    )
    keys, logits = jax.random.split(jax.random.key(0), 3), np.tile(np.log(P), (3, 1))
    tokens = jax.jit(sample)(logits, keys, None, Sampler.of(config), np.arange(3))
    assert tokens.tolist() == [2, 0, 3]


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95])
def test_the_nucleus_equals_sorting(top_p):
    p = np.random.default_rng(0).dirichlet(np.full(1000, 0.1), size=8).astype(np.float32)
    ordered = -np.sort(-p, axis=1)
    last = ordered[np.arange(8), np.argmax(ordered.cumsum(axis=1) >= top_p, axis=1)]
    np.testing.assert_array_equal(nucleus(p, top_p), p >= last[:, None])


def test_half_a_character_is_not_streamed():
    transcript, tokens, shown = Transcript(ByteTokenizer(), [65], ()), list("a€b".encode()), []
    for count in range(1, 6):
        transcript.extend(tokens[count - 1 : count], ends_in_stop_token=False)
        shown.append(transcript.unshown(final=False))
    assert shown == ["a", "", "", "€", "b"]
