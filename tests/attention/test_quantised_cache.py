"""A quantised cache, against NumPy attention over what the cache says that it holds."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.attention import Context, SoftmaxAttention
from kvlab.attention.cache.exact import NOWHERE
from kvlab.attention.cache.headwise import HeadwiseCache
from kvlab.attention.cache.pool import resize_pool
from kvlab.errors import KvlabError
from kvlab.inference.step import compiled_step
from kvlab.model.building import abstract_model
from tests import plugin  # noqa: F401
from tests.support import random_model, random_tokens, small_config

pytestmark = pytest.mark.slow

KINDS = {
    "gqa": {"attention": "gqa"},
    "mla": {"attention": "mla"},
    "mla-normed": {"attention": "mla", "qk_norm": True},
    "lrkv-rebuilt": {"attention": "lrkv", "lrkv.rotary": "rebuild", "qk_norm": True},
    "lrkv-whole-keys": {"attention": "lrkv", "lrkv.whole_keys": True, "lrkv.num_kv_heads": 2},
    "lrkv-factored": {"attention": "lrkv", "lrkv.rotary": "factored"},
    "tied": {"attention": "tied"},
}


@functools.cache
def layer_of(kind):
    return random_model(small_config(num_layers=1, **KINDS[kind])).blocks[0].attention


def empty(layer, cache_dtype, capacity=64):
    return layer.quantized(layer.init_cache(2, capacity), cache_dtype, True)


def pooled(cache):
    return resize_pool([HeadwiseCache.like(cache, 2)], [(60, 64)], [(1, 1)])[0]


@jax.jit
def feed(layer, cache, x, start, real):
    """Returns the outputs, the cache, the attention mass, and what the cache says it holds."""
    positions = start[:, None] + jnp.arange(x.shape[1])
    context = Context(positions, real, taps=frozenset({"mass"}))
    out, cache, taps = layer.tapped(x, context, cache)
    held = layer.queries(x, positions), *layer.expand(*cache.read())
    return out, replace(cache, vacancy=None), taps["mass"], held


def inputs(time):
    """Far from centred, as real keys are."""
    return (np.random.default_rng(0).normal(size=(2, time, 40)) + 1).astype(np.float32)


def run(layer, cache, x, pieces, lengths=(99, 99)):
    """Feeds pieces of these sizes. Each row is padding from its length on."""
    start, lengths = 0, np.array(lengths)
    for size in pieces:
        real = (start + np.arange(size) < lengths[:, None]).astype(np.int32)
        found = feed(layer, cache, x[:, start : start + size], np.minimum(start, lengths), real)
        cache, start = found[1], start + size
    return found


def assert_attends_to_what_it_holds(layer, found):
    out, cache, mass, (queries, keys, values) = jax.device_get(found)
    heads, lengths = queries.shape[2], cache.head_lengths
    bias = jax.device_get(found[1].bias)
    outputs = np.zeros((2, heads, values.shape[3]))
    for row, head in np.ndindex(2, heads):
        own, group = head * lengths.shape[1] // heads, head * keys.shape[2] // heads
        mine = np.s_[row, : lengths[row, own], group]
        logits = layer.scale * keys[mine].astype(np.float64) @ queries[row, 0, head]
        if bias is not None:
            logits += bias[row, head * bias.shape[1] // heads, : len(logits)]
        weights = np.exp(logits - np.logaddexp.reduce(logits))
        outputs[row, head] = weights @ values[mine]
        np.testing.assert_allclose(mass[row, head, : len(weights)], weights, atol=2e-5)
        assert mass[row, head].sum() == pytest.approx(1, abs=1e-4)
    wanted = outputs.reshape(2, -1) @ np.asarray(layer.output.kernel[...])
    np.testing.assert_allclose(out[:, 0], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "cache_dtype"),
    [
        *((kind, "int4") for kind in KINDS),
        ("gqa", "k8v4"),
        ("mla", "int8"),
        ("gqa", "lean3"),
        ("lrkv-rebuilt", "lean4"),
    ],
)
def test_decoding_equals_dequantising_and_then_attending(kind, cache_dtype):
    layer, x = layer_of(kind), inputs(50)
    found = run(layer, empty(layer, cache_dtype), x, [1] * 50)
    assert_attends_to_what_it_holds(layer, found)
    exact = layer.compress(x, np.tile(np.arange(50), (2, 1)))
    for name, stored in jax.jit(lambda x: x.read()[0])(found[1]).items():
        errors = np.linalg.norm(stored[:, :50] - exact[name], axis=3)
        errors = (errors / np.linalg.norm(exact[name], axis=3).mean()).max(axis=(0, 2))
        bits = getattr(dict(found[1].formats)[name], "bits", None)
        assert errors.max() < {3: 0.4, 4: 0.25}.get(bits, 0.02), name
        if cache_dtype.startswith("lean") and bits in (3, 4):  # a sink and the latest 8 have 8 bits
            assert errors[1:42].min() > 0.02 > np.delete(errors, np.s_[1:42]).max()
        if cache_dtype == "int4":  # the sinks and the latest 32 have only bf16's error
            assert np.delete(errors, np.s_[4:18]).max() < 0.01
            assert bits != 4 or errors[4:18].min() > 0.01


@pytest.mark.parametrize("by_head", [False, True])
def test_pieces_and_padding_leave_the_same_tokens_exact(by_head):
    layer, x, lengths = layer_of("gqa"), inputs(60), (59, 33)
    cache = empty(layer, "int4")
    alone = run(layer, cache, x, [1] * 59, lengths)[1]
    cache = pooled(cache) if by_head else cache
    pieces = run(layer, cache, x, [1, 1, 19, 19, 19], lengths)[1]
    np.testing.assert_array_equal(pieces.exact.slots, alone.exact.slots)
    for row, length in enumerate(lengths):
        found, wanted = (y.read()[0]["value"][row, :length] for y in (pieces, alone))
        assert np.mean(np.abs(found - wanted) > 0.02) < 0.01  # a rare code rounds the other way
    last = feed(layer, pieces, x[:, 59:], np.array(lengths), np.ones((2, 1), np.int32))
    assert_attends_to_what_it_holds(layer, last)


@pytest.mark.parametrize(("cache_dtype", "by_head"), [("int4", False), ("lean3", True)])
def test_evictions_change_no_byte_of_a_slot(cache_dtype, by_head):
    layer, x, rng = layer_of("gqa"), inputs(64), np.random.default_rng(0)
    cache = empty(layer, cache_dtype)
    cache = pooled(cache) if by_head else cache
    cache = run(layer, cache, x, [19] * 3)[1]
    order = np.argsort(rng.random((2, 2, 64)) + (np.arange(64) >= 57), axis=2)
    keep = np.array([[40, 45], [50, 30]] if by_head else [40, 50])
    holes, rows = np.array([[3, 20], [29, 0]]), np.ones((2, 2 if by_head else 1), bool)

    @jax.jit
    def evicted(cache):
        after = cache.holding(cache.opened(64).reordered(order, keep)).without(holes, rows)
        stored = (jax.tree.map(y.by_head, y.parts) for y in (cache, after))
        return after, *zip(stored, (cache.read()[0], after.read()[0]), strict=True)

    cache, before, after = jax.device_get(evicted(cache))
    assert (cache.exact.slots == NOWHERE).any()
    for row, group in np.ndindex(2, 2):
        kept = order[row, group, : np.broadcast_to(keep.reshape(2, -1), (2, 2))[row, group]].copy()
        front = np.delete(np.arange(len(kept)), holes[row, group])
        kept = kept[front]
        for old, new in zip(*map(jax.tree.leaves, (before[0], after[0])), strict=True):
            assert old[row, group][:, kept].tobytes() == new[row, group][:, front].tobytes()
        for name, new in after[1].items():
            np.testing.assert_array_equal(new[row, front, group], before[1][name][row, kept, group])
    for step in range(57, 62):  # tokens, evicted or not, go on leaving the window
        found = feed(layer, cache, x[:, step, None], np.full(2, step), np.ones((2, 1), np.int32))
        assert_attends_to_what_it_holds(layer, found)
        cache = found[1]


@pytest.mark.parametrize(("cache_dtype", "by_head"), [("k8v4", False), ("int4", True)])
def test_zeros_outliers_and_nan_in_unfilled_slots(cache_dtype, by_head):
    layer, x = layer_of("gqa"), inputs(50)
    x[0, 5:9], x[1, 6] = 0, 1e4
    clean = empty(layer, cache_dtype)
    clean = pooled(clean) if by_head else clean
    nan = {"bfloat16": jnp.nan, "uint16": 0x7FC0}  # a pool may hold bfloat16 as bits
    nans = jax.tree.map(lambda y: y + nan.get(y.dtype.name, 0), clean)
    for steps in (5, 50):  # int4's ring is at first mostly empty
        out, cache, *_ = run(layer, nans, x, [1] * steps)
        np.testing.assert_array_equal(out, run(layer, clean, x, [1] * steps)[0])
        assert np.isfinite(out).all()
    assert not np.any(cache.read()[0]["value"][0, 5:9])


@pytest.mark.parametrize(
    ("kind", "role"), [("mla-normed", "uncentred_key"), ("lrkv-rebuilt", "unrotated_key")]
)
def test_a_role_that_would_give_wrong_logits_is_refused(kind, role, monkeypatch):
    layer, ones = layer_of(kind), np.ones((2, 1), np.int32)
    monkeypatch.setattr(type(layer), "role_of", SoftmaxAttention.role_of)
    with pytest.raises(KvlabError, match=role):
        jax.eval_shape(feed, layer, empty(layer, "int4"), inputs(1), ones[:, 0], ones)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("cache_dtype", "per_head", "fixed"),
    [
        ("int8", 2 * (16 + 2), 0),
        ("k8v4", (16 + 2) + (8 + 4), 0),
        ("int4", 2 * (8 + 4), 36 * (2 * 2 * 16 * 2 + 4) + 2 * 16 * 4 + 4),
        ("lean4", 2 * (8 + 2), 9 * (2 * 2 * (16 + 2) + 4) + 2 * 16 * 2 + 4),
        ("lean3", (8 + 2) + (6 + 2), 9 * (2 * 2 * (16 + 2) + 4) + 2 * 16 * 2 + 4),
    ],
)
def test_bytes_of_a_hybrid_follow_the_formula(dtype, cache_dtype, per_head, fixed):
    model = abstract_model(small_config(attention=["gqa", "gdn"], dtype=dtype))
    cache, plain = (
        jax.eval_shape(lambda model, x=x: model.init_cache(3, 100, cache_dtype=x), model)
        for x in (cache_dtype, None)
    )
    saved = 100 * 2 * (2 * 16 * jnp.dtype(dtype).itemsize - per_head) - fixed
    assert cache.nbytes == plain.nbytes - 3 * saved


@pytest.mark.parametrize("cache_dtype", ["int8", "int4", "lean3"])
def test_a_step_makes_no_full_precision_copy_of_even_one_layer(cache_dtype):
    model = abstract_model(small_config(attention="gqa", num_layers=1, head_dim=128))
    cache = jax.eval_shape(lambda x: x.init_cache(8, 16384, cache_dtype=cache_dtype), model)
    token = jax.ShapeDtypeStruct((8, 1), jnp.int32)
    compiled = compiled_step.lower(model, cache, token, None, False, None).compile()
    in_bf16 = 8 * 16384 * 2 * 2 * 128 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < in_bf16 / 12


def test_int4_stays_near_the_exact_cache_when_its_sinks_are_written_again():
    policy = kvlab.StreamingLLM(budget=40, by_slot=True)
    model, tokens = random_model(small_config(attention="gqa", num_layers=1)), random_tokens(2, 90)

    def probabilities(cache_dtype):
        cache = model.init_cache(2, 40, policy=policy, cache_dtype=cache_dtype)
        for token in tokens.T:
            logits, cache = kvlab.decode_step(model, token, cache)
            yield jax.nn.softmax(logits)

    exact, stored = (np.array([*probabilities(x)]) for x in (None, "int4"))
    divergence = np.sum(exact * np.log(exact / stored), axis=2)
    assert divergence[:36].max() < 1e-3
    assert 1e-5 < divergence[36:].mean() < 0.01


@pytest.mark.parametrize(
    ("settings", "cache_dtype", "message"),
    [
        ({"attention": "mla"}, "k8v4", "Use --cache-dtype int8 or int4"),
        ({"attention": "gqa", "head_dim": 2}, "int8", "narrower than 4"),
        ({"attention": "gdn"}, "int8", "no KV cache to quantise"),
        ({"attention": "gqa"}, "fp8", "int8"),
    ],
)
def test_a_type_that_cannot_serve_is_refused(settings, cache_dtype, message):
    model = abstract_model(small_config(**settings))
    with pytest.raises(KvlabError, match=message):
        jax.eval_shape(lambda x: x.init_cache(1, 4, cache_dtype=cache_dtype), model)
