"""Sliding windows and sink logits. The families' tests pin the full pass to transformers."""

import functools

import jax
import numpy as np
import pytest

import kvlab
from kvlab.attention import Context
from kvlab.attention.cache.exact import NOWHERE
from tests.attention.test_quantised_cache import inputs
from tests.retention import oracle
from tests.support import TEXT, forward, random_model, random_tokens, small_config

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("windows")]
WINDOW = 7


@functools.cache
def hybrid(sink_logits=True):
    settings = {"window_size": WINDOW, "sink_logits": sink_logits, "vocab_size": 257}
    return random_model(small_config(attention="local-global", **settings))


@functools.cache
def layer_of(attention, window):
    config = small_config(
        attention=attention, num_layers=1, window_layers="all", window_size=window, sink_logits=True
    )
    return random_model(config).blocks[0].attention


@jax.jit
def feed(layer, cache, x, start, ids):
    return layer(x, Context(start[:, None] + np.arange(x.shape[1]), ids), cache)


def in_pieces(layer, cache, x, pieces, lengths):
    """Returns all outputs and the last cache. Each row is padding from its length on."""
    start, outputs = 0, []
    for size in pieces:
        real = (start + np.arange(size) < lengths[:, None]).astype(np.int32)
        out, cache = feed(
            layer, cache, x[:, start : start + size], np.minimum(start, lengths), real
        )
        start, outputs = start + size, [*outputs, out]
    return np.concatenate(outputs, axis=1), cache


@pytest.mark.parametrize("attention", ["gqa", "mla", "lrkv"])
def test_pieces_and_steps_far_past_the_window_equal_the_full_pass(attention):
    layer, x, lengths = layer_of(attention, WINDOW), inputs(60), np.array([60, 38])
    pieces = [1, 1, 10, 1, 1, 1, 10, 10, 10, *[1] * 15]
    found, cache = in_pieces(layer, layer.init_cache(2, 60), x, pieces, lengths)
    whole, _ = in_pieces(layer, None, x, [60], lengths)
    real = np.arange(60) < lengths[:, None]
    np.testing.assert_allclose(found[real], whole[real], atol=1e-4)
    assert cache.capacity == WINDOW
    assert sorted(cache.token_positions[1, 0].tolist()) == [*range(38 - WINDOW, 38)]


@pytest.mark.parametrize("window", [20, 45])
def test_an_int4_ring_keeps_exact_just_the_tokens_that_are_in_it(window):
    layer, x, lengths = layer_of("gqa", window), inputs(120), np.array([120, 43])
    pieces = [1, 1, 30, *[1] * 20, 30, 30, *[1] * 8]
    empty = layer.quantized(layer.init_cache(2, 120), "int4", False)
    found, cache = in_pieces(layer, empty, x, pieces, lengths)
    whole, exact = in_pieces(layer, layer.init_cache(2, 120), x, pieces, lengths)
    errors = np.abs(cache.read()[0]["value"] - exact.read()[0]["value"]).max(axis=(2, 3))
    for row, length in enumerate(lengths):
        positions = np.asarray(cache.token_positions[row, 0, : min(length, window)])
        is_exact = (positions < 4) | (positions >= length - 32)
        slots = np.asarray(cache.exact.slots[row]).ravel()
        assert sorted(slots[slots != NOWHERE]) == np.flatnonzero(is_exact).tolist()
        np.testing.assert_array_equal(errors[row, : len(positions)] < 0.05, is_exact)
        assert errors[row].max() < 0.8
        gap = np.linalg.norm((found - whole)[row, :length]) / np.linalg.norm(whole[row, :length])
        assert gap < (0.02 if window < 32 else 0.15)


def test_a_packed_row_leaves_only_its_last_document_in_the_ring():
    model, tokens = hybrid(), random_tokens(1, 24)
    ids = np.repeat([[1, 2]], [19, 4], axis=1)
    _, cache = kvlab.prefill(model, tokens[:, :23], model.init_cache(1, 24), ids)
    logits, _ = kvlab.decode_step(model, tokens[:, 23], cache)
    np.testing.assert_allclose(logits[0], forward(model, tokens[:, 19:])[0, -1], atol=1e-4)


@pytest.mark.parametrize("time", [1, 9])
def test_a_sink_takes_its_share_of_the_attention_mass(time):
    model = hybrid()
    taps = jax.jit(
        lambda x: model.hidden_states(x, cache=model.init_cache(1, 9), taps=["mass", "inputs"]).taps
    )(random_tokens(1, time))
    layer = model.blocks[1].attention
    q, k, _ = oracle.project(layer, taps["inputs"][1][0], np.arange(time))
    weights = np.tril(np.exp(layer.scale * np.einsum("thw,shw->hts", q, np.repeat(k, 3, axis=1))))
    weights /= weights.sum(axis=2, keepdims=True) + np.exp(layer.sink_logits[:, None, None])
    assert list(taps["mass"]) == [1]
    np.testing.assert_allclose(taps["mass"][1][0, :, :time], weights.sum(axis=1), atol=1e-5)


class WindowedRun(oracle.Run):
    def feed(self, token):
        for kept in self.layers[0].kept:
            del kept[: 1 - WINDOW]
        return super().feed(token)

    def make_room(self):
        layers, self.layers = self.layers, self.layers[1:]
        super().make_room()
        self.layers = layers


def test_a_policy_evicts_from_the_full_layers_alone():
    budget = WINDOW - 2
    model, policy = hybrid(sink_logits=False), kvlab.H2O(budget=budget, window=2, sinks=1)
    prompts = [row[:n].tolist() for row, n in zip(random_tokens(3, 15), (15, 2, 9), strict=True)]
    result = kvlab.generate(
        model, prompts, policy=policy, max_new_tokens=14, batch_size=2, ignore_eos=True
    )
    for prompt, output in zip(prompts, result.outputs, strict=True):
        run = WindowedRun(model, oracle.h2o, budget, 1, 2, budget - 1, 2)
        logits = run.follow([*prompt, *output.tokens[:-1]], len(prompt))
        assert list(output.tokens) == logits.argmax(axis=1).tolist()


def test_the_cache_is_flat_past_the_window():
    config = small_config(attention="gqa", window_layers="all", window_size=WINDOW)
    model, token = random_model(config), 2 * 2 * 2 * 16 * 4
    assert model.init_cache(1, 10_000).nbytes == model.init_cache(1, WINDOW).nbytes
    assert model.init_cache(1, 3).capacities == (3, 3)
    size = kvlab.model_size(config)
    assert (size.cache_bytes_per_token, size.state_bytes) == (0, WINDOW * token)
    result = kvlab.generate(model, [[1] * 20], max_new_tokens=20, prefill_chunk=8, ignore_eos=True)
    assert result.peak_cache_tokens == WINDOW
    assert result.cache_bytes == model.init_cache(1, WINDOW).nbytes
    with pytest.raises(kvlab.KvlabError, match="keeps only its window of 7"):
        model.init_cache(1, 8, policy=kvlab.H2O(budget=4))


def test_a_document_and_a_later_turn_continue_the_ring():
    model, options = hybrid(), {"max_new_tokens": 9, "ignore_eos": True, "prefill_chunk": 16}
    first = kvlab.generate(model, ["a", "bcd"], document=TEXT[:30], return_cache=True, **options)
    second = kvlab.generate(model, ["efg", "h"], cache=first.cache, return_cache=True, **options)
    for text, output in zip(second.cache.record.fetched().tokens, second.outputs, strict=True):
        logits = forward(model, np.pad(text, (0, 64 - len(text)))[None])[0, : len(text)]
        assert logits.argmax(axis=1)[-10:-1].tolist() == list(output.tokens)


def test_a_conversion_keeps_the_windows(tmp_path):
    model, tokens = hybrid(sink_logits=False), random_tokens(2, 30)
    (tmp_path / "text.txt").write_text(TEXT)
    options = {"data": tmp_path / "text.txt", "sampled_share": 0, "calibration_tokens": 256}
    converted = kvlab.compress(model, method="mla", cache_ratio=1, **options).model
    assert converted.config.windowed_layers == (0,)
    np.testing.assert_allclose(forward(converted, tokens), forward(model, tokens), atol=2e-2)
    with pytest.raises(kvlab.KvlabError, match="--ranks uniform"):
        kvlab.compress(model, cache_ratio=0.8, ranks="greedy", **options)
    with pytest.raises(kvlab.KvlabError, match="sink logits"):
        kvlab.compress(hybrid(), method="gqa", cache_ratio=0.5, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window_layers": [2]}, "window_layers counts from 0 to 1"),
        ({"window_layers": [0], "attention": "gdn"}, "only softmax attention has a sliding"),
        ({"window_size": 0}, "window_size"),
    ],
)
def test_an_impossible_window_is_refused(settings, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.model_size(small_config(**settings))
