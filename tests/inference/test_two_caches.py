"""`speculative` against plain decoding, `retrieval` against NumPy, and caches on the host."""

import functools
import gc
import weakref
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import kvlab
import tests.plugin  # noqa: F401
from kvlab import KvlabError, Retrieval, Speculative
from kvlab.attention.cache import host
from kvlab.inference.engine import Engine
from kvlab.inference.scoring import score_tokens
from kvlab.inference.two_caches import draft_length
from kvlab.model import memory
from kvlab.model.building import abstract_model
from kvlab.model.cache_spec import CacheSpec
from tests.support import random_model, random_tokens, small_config

TEXT = random_tokens(4, 128, vocab_size=256).tolist()
GREEDY = {"ignore_eos": True, "logprobs": True, "max_new_tokens": 20}
DRAFTING = {"budget": 24, "draft": 3, "adapt": False, "block": 48}
MODELS = {
    "gqa": {"attention": ("gqa",), "num_layers": 2},
    "one": {"attention": ("gqa",), "num_layers": 1},
    "latent": {"attention": ("mla", "kda", "lrkv"), "num_layers": 3},
    "windowed": {"attention": ("tied", "mqa"), "num_layers": 2, "window_layers": (1,)}
    | {"window_size": 12, "sink_logits": True},
}


@dataclass(frozen=True, kw_only=True)
class Useless(Speculative):
    """Chooses the slots that had the least attention."""

    sinks: int = 0
    window: int | None = 0

    def score(self, slots):
        return -slots.rating


@functools.cache
def model_of(name):
    """It writes only letters, so that any token is a stop string, and "z" is its stop token."""
    sampling = {
        "suppress_tokens": [x for x in range(257) if not 65 <= x < 123],
        "stop_tokens": [122],
    }
    settings = {"vocab_size": 257, "tie_embeddings": False, "sampling": sampling}
    return random_model(small_config(**settings, **MODELS[name]))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(found, expected):
    assert [(x.tokens, x.text, x.finish_reason) for x in found.outputs] == [
        (x.tokens, x.text, x.finish_reason) for x in expected.outputs
    ]
    pairs = zip(found.outputs, expected.outputs, strict=True)
    errors = [np.abs(np.subtract(x.logprobs, y.logprobs)).max() for x, y in pairs]
    # A number that float32 leaves on the edge of two codes may be stored as either, in a rare row.
    assert max(errors) < (2e-2 if expected.cache_dtype else 1e-4)
    assert np.median(errors) < 1e-4


@pytest.mark.parametrize(
    ("name", "cache_dtype", "full_cache"),
    [
        ("gqa", None, "host"),
        slow("gqa", "int4", "device"),
        slow("latent", None, "device"),
        slow("windowed", "int4", "host"),
    ],
)
def test_speculative_gives_the_output_of_plain_decoding(name, cache_dtype, full_cache):
    model, gains = model_of(name), []

    @settings(max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(
        lengths=st.tuples(st.integers(1, 40), st.integers(1, 128)),
        limits=st.lists(st.integers(1, 32), min_size=3, max_size=3),
        kind=st.sampled_from([Speculative, Useless]),
        temperature=st.sampled_from([0, 0.7, 3]),
        top_p=st.sampled_from([1, 0.8]),
        penalty=st.sampled_from([1.01, 1.5]),
        stop_at=st.integers(2, 31),
        seed=st.integers(0, 99),
    )
    def check(lengths, limits, kind, temperature, top_p, penalty, stop_at, seed):
        prompts = [TEXT[0][:70], *(x[:n] for x, n in zip(TEXT[1:], lengths, strict=False))]
        options = GREEDY | {"temperature": temperature, "top_p": top_p, "top_k": 9, "seed": seed}
        options |= {"repetition_penalty": penalty, "max_new_tokens": [32, *limits[1:]]}
        ask = functools.partial(kvlab.generate, model, prompts, cache_dtype=cache_dtype, **options)
        ask = functools.partial(
            ask, stop=ask().outputs[0].text[stop_at - 2 :][:2], ignore_eos=False
        )
        assert_same(found := ask(policy=kind(full_cache=full_cache, **DRAFTING)), ask())
        gains.append(found.tokens_per_check)

    check()
    assert 1 <= min(gains) < max(gains) < 4  # so drafts were both kept and refused


def test_a_small_cache_that_holds_everything_has_every_draft_kept():
    policy = Speculative(full_cache="host", **DRAFTING)
    options = GREEDY | {"max_new_tokens": 13, "temperature": 1.0}
    found = kvlab.generate(model_of("gqa"), [TEXT[0][:4]], policy=policy, **options)
    assert found.tokens_per_check == 4


@pytest.mark.slow
@pytest.mark.parametrize("full_cache", ["device", "host"])
def test_documents_refilled_rows_and_later_turns_are_those_of_plain_decoding(full_cache):
    def converse(policy, cache_dtype):
        ask = functools.partial(kvlab.generate, model_of("gqa"), **GREEDY)
        questions, limits = [TEXT[1][:9], TEXT[2][:20], TEXT[3][:3]], [20, 7, 12]
        options = {"policy": policy, "cache_dtype": cache_dtype, "document": TEXT[0]}
        options |= {"batch_size": 2, "max_new_tokens": limits, "prefill_chunk": 32}
        stop = ask(questions, **options).outputs[0].text[5:7]
        first = ask(questions, return_cache=True, stop=stop, **options)
        assert first.outputs[0].finish_reason == "stop"
        return first, ask([TEXT[1][:5]] * 2, cache=first.cache.take([0, 2]))

    policy = Speculative(full_cache=full_cache, full_cache_dtype="float32", **DRAFTING)
    for found, expected in zip(converse(policy, "int8"), converse(None, None), strict=True):
        assert_same(found, expected)


def retrieved_by_numpy(model, tokens, prompt, policy):
    """Returns a one-layer model's log-probability of each token after the prompt."""
    block, positions = model.blocks[0], np.arange(len(tokens))[None]
    x = model.embedding[...][np.array([tokens])]
    inputs, layer = block.attention_norm(x), block.attention
    queries = np.float64(layer.queries(inputs, positions)[0]).reshape(len(tokens), 2, 3, -1)
    keys, values = (np.float64(y[0]) for y in layer.compress(inputs, positions).values())

    def attention(at, group, slots):
        weights = np.exp(layer.scale * queries[at, group] @ keys[slots, group].T)
        return weights / weights.sum(axis=1, keepdims=True)

    def rate(askers, weights, group):
        rating = np.zeros(len(tokens))
        for at, weight in zip(askers, weights, strict=True):
            slots = np.arange(at + 1 if at < prompt else askers[0])
            rating[slots] = np.maximum(rating[slots], weight * attention(at, group, slots).max(0))
        return rating

    def choose(rating, common, now):
        passed_on = np.where(np.arange(len(rating)) < policy.sinks, 0, rating**2 + 48 * common)
        scores = [
            max([rating[s], *(0.97**d * passed_on[s - d] for d in (1, 2) if d <= s)])
            for s in range(now)
        ]
        scores[: policy.sinks] = [np.inf] * policy.sinks
        scores[-policy.window :] = [np.inf] * policy.window
        return np.argsort(scores, kind="stable")[-(policy.budget - policy.interval + 1) :]

    heads, askers = np.zeros(queries.shape), range(prompt - 24, prompt)
    ratings = np.array([rate(askers, 0.93 ** np.arange(24)[::-1], group) for group in range(2)])
    for at in range(prompt - 1, len(tokens)):
        into = (at - prompt) % policy.interval
        if into == 0:
            ratings = np.float64(ratings.astype(jax.numpy.bfloat16))
            chosen = [choose(x, np.mean(ratings**2, axis=0), at) for x in ratings]
        is_pass = into == policy.interval - 1
        for group in range(2):
            slots = np.arange(at + 1) if is_pass else np.r_[chosen[group], at - into : at + 1]
            heads[at, group] = attention(at, group, slots) @ values[slots, group]
            if is_pass and at > prompt:
                new = rate(range(at - into, at + 1), 0.8 ** np.arange(into + 1)[::-1], group)
                ratings[group] = np.maximum(new, ratings[group] / 2)
    mixed = layer.output(np.float32(heads).reshape(1, len(tokens), -1))
    hidden = block.feed_forward(block.route(x + mixed, positions + 1))
    scores = jax.nn.log_softmax(model.logits(model.final_norm(hidden))[0])
    return scores[np.arange(prompt - 1, len(tokens) - 1), np.array(tokens[prompt:])]


@pytest.mark.parametrize("full_cache", [slow("host"), slow("device")])
def test_retrieval_decodes_and_scores_as_its_numpy_version(full_cache):
    model, prompts = model_of("one"), [TEXT[0][:100], TEXT[1][:70]]
    sizes = {"budget": 30, "window": 3, "interval": 6, "successors": 2, "block": 48}
    policy = Retrieval(full_cache=full_cache, **sizes)
    outputs = kvlab.generate(model, prompts, policy=policy, **GREEDY).outputs
    pairs = [np.array(x) for x in prompts], [np.array(x.tokens) for x in outputs]
    scored, exact = (score_tokens(Engine.of(model, policy=x), *pairs)[0] for x in (policy, None))
    for prompt, output, scores, full in zip(prompts, outputs, scored, exact, strict=True):
        expected = retrieved_by_numpy(model, prompt + output.tokens, len(prompt), policy)
        np.testing.assert_allclose(output.logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scores.log_probability, expected, atol=1e-4)
        assert np.abs(full.log_probability - expected).max() > 0.01


@pytest.mark.slow
def test_the_choice_does_not_depend_on_where_a_prompts_chunks_end():
    options = GREEDY | {"policy": Retrieval(budget=24, block=48)}
    ask = functools.partial(kvlab.generate, model_of("gqa"), [TEXT[0][:97]], **options)
    assert_same(ask(prefill_chunk=32), ask())


@pytest.mark.slow
def test_a_saved_host_cache_answers_as_its_document_and_is_left_as_it_is(tmp_path):
    model, options = (
        model_of("gqa"),
        {"policy": Retrieval(budget=24, block=48), "prefill_chunk": 32},
    )
    kvlab.save(kvlab.read_document(model, TEXT[0], **options), tmp_path / "a.kv")
    cache, ask = kvlab.load_cache(tmp_path / "a.kv"), functools.partial(kvlab.generate, **GREEDY)
    expected = ask(model, [TEXT[1][:9]], document=TEXT[0], **options)
    for _ in range(2):
        assert_same(found := ask(model, [TEXT[1][:9]], cache=cache, **options), expected)
    assert found.host_cache_bytes == expected.host_cache_bytes > 0


@pytest.mark.transformers
def test_the_harness_scores_the_tokens_that_retrieval_generates():
    from kvlab.eval.harness import KvlabLM

    model, policy, prompt = model_of("one"), Retrieval(budget=24), TEXT[0][:20] * 4
    (output,) = kvlab.generate(model, [prompt], policy=policy, **GREEDY).outputs
    harness = KvlabLM(model, policy=policy, max_length=128)
    ((score, _),) = harness._loglikelihood_tokens([(None, prompt, output.tokens)])
    assert score == pytest.approx(sum(output.logprobs), abs=1e-3)


@pytest.mark.slow
def test_perplexity_loses_nothing_under_speculative_and_something_under_retrieval():
    texts = ["A text that is scored as decoding would see it, token by token. " * 2]
    score = functools.partial(kvlab.perplexity, model_of("gqa"), texts, context=64, kl=True)
    exact, lossy = (score(policy=x(budget=0.3)) for x in (Speculative, Retrieval))
    assert exact.kl < 1e-5 < 1e-2 < lossy.kl
    assert exact.loss == pytest.approx(score().loss, abs=1e-5)
    assert exact.host_cache_bytes == 0 < lossy.cache_bytes < lossy.host_cache_bytes / 2


@pytest.mark.slow
def test_the_device_holds_two_blocks_of_a_host_cache_however_long_it_is(monkeypatch):
    alive, counts, copy = [], [], host.block

    def counted(*arguments):
        block = copy(*arguments)
        alive.append(weakref.ref(block.parts["key"]))
        counts.append(sum(x() is not None for x in alive))
        return block

    monkeypatch.setattr(host, "block", counted)
    gc.collect()
    policy = Retrieval(budget=24, block=48)
    options = GREEDY | {"policy": policy, "prefill_chunk": 32, "return_cache": True}
    short, long = (kvlab.generate(model_of("gqa"), [x], **options) for x in (TEXT[0], TEXT[1] * 4))
    assert max(counts) == 2
    sizes = ("cache_bytes", "peak_cache_bytes", "prefill_cache_bytes")
    assert [getattr(short, x) for x in sizes] == [getattr(long, x) for x in sizes]
    slot = 2 * 2 * 16 * 4 + 4  # keys and values of two heads, and a position
    assert long.cache_bytes == 2 * (24 * slot + 8) + 8  # with each cache's lengths and position
    assert long.host_cache_bytes == 2 * (512 + 19) * (slot + 2 * 2)  # with two ratings
    assert long.cache.device_bytes == 12


@pytest.mark.slow
def test_the_full_cache_goes_to_the_host_only_if_the_device_cannot_hold_it(monkeypatch):
    model, policy = model_of("gqa"), Speculative(**DRAFTING)
    ask = functools.partial(
        kvlab.generate, model, [x[:70] for x in TEXT[:3]], prefill_chunk=32, **GREEDY
    )
    assert ask(policy=policy).host_cache_bytes == 0
    expected = ask()
    monkeypatch.setenv("KVLAB_MEMORY_GB", str((memory.bytes_of(model) + 120_000) / 1e9))
    with pytest.raises(KvlabError, match="Decoding needs"):
        ask(policy=replace(policy, full_cache="device"))
    assert_same(found := ask(policy=policy), expected)
    assert found.host_cache_bytes > 0


@pytest.mark.parametrize(("rows", "new_tokens"), [(30, 1), (1, 2000)])
def test_a_full_cache_too_large_for_the_host_is_refused_at_once(rows, new_tokens, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 1e6)
    monkeypatch.setattr(Engine, "prefill", None)
    options = {"document": TEXT[0], "max_new_tokens": new_tokens}
    with pytest.raises(KvlabError, match=r"full cache needs at least .* of host memory"):
        kvlab.generate(model_of("gqa"), [[1]] * rows, policy=Retrieval(budget=24), **options)


def test_drafts_shorten_to_nothing_where_they_would_not_pay_and_are_tried_again(monkeypatch):
    monkeypatch.setattr(draft_length, "target_platform", lambda: "gpu")
    sizes = {"width": 576, "num_heads": 9, "head_dim": 64, "mlp_width": 1536, "num_layers": 8}
    model = abstract_model(small_config(attention="gqa", **sizes, gqa={"num_kv_heads": 3}), None)
    length = draft_length.DraftLength(model, CacheSpec.of(model, Speculative(budget=256)))

    def best(rows, tokens, on_host=False):
        return length.best(8, np.full(rows, tokens), np.full(rows, 256), on_host)

    assert best(1, 300) == 0
    assert best(8, 8000) > 0
    length.observe(kept=0, checked=80, tokens=10)
    assert best(8, 8000) == 0
    length.observe(kept=0, checked=0, tokens=500)
    assert best(8, 8000) > 0
    length.observe(kept=800, checked=800, tokens=9)
    assert best(8, 8000) == 8


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda _: Speculative(budget=9, full_cache="disk"), "Unknown full_cache"),
        (lambda _: Speculative(budget=9, full_cache_dtype="int5"), "Unknown cache dtype"),
        (lambda _: Speculative(budget=9, draft=64), "at most 63"),
        (lambda _: Retrieval(budget=9, allocation="head"), "same budget"),
        (lambda x: x.init_cache(1, 8, policy=Retrieval(budget=24)), "Use generate or chat"),
        (lambda x: kvlab.generate(x, [[1]], policy=Retrieval(budget=20, interval=16)), "15 new"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(KvlabError, match=message):
        attempt(model_of("gqa"))
