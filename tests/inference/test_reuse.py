"""A second turn, a shared document, a user's loop and refilled rows, each against the plain way."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import kvlab
import tests.plugin  # noqa: F401
from kvlab.inference.runner import Runner
from kvlab.retention import make_policy
from kvlab.retention.policies.predictor import Predictor
from tests.support import forward, random_model, random_tokens, small_config

pytestmark = pytest.mark.slow

# One layer for each kind of cache.
VARIANTS = ["mqa", "mla", "lrkv", "kda"]
LAYERS = {
    "streaming-by-slot": ("lrkv", "gdn"),
    "snapkv": ("gqa", "tied"),
    "dynts": ("mla",),
}
TEXT = random_tokens(6, 30, vocab_size=256).tolist()
BUDGET = 20
GREEDY = {"ignore_eos": True, "max_new_tokens": 6}


@functools.cache
def model_of(*variants):
    config = small_config(attention=variants, num_layers=len(variants), vocab_size=257)
    return random_model(replace(config, residual_scale=0.5, tie_embeddings=False))


@functools.cache
def policy_of(name, model, budget):
    extra = {"by_slot": "slot" in name}
    if name == "dynts":  # which must hold the whole prompt
        predictor = Predictor(40, model.fingerprint(), "##", nnx.Rngs(0))
        extra = {"predictor": predictor, "beyond_prompt": True}
        budget = 8
    return make_policy(name.removesuffix("-by-slot"), budget=budget, **extra)


def grouped(values):
    """Keeps the tests that share compiled programs in one process."""
    return [pytest.param(x, marks=pytest.mark.xdist_group(f"reuse-{x}")) for x in values]


def case(name, budget):
    if name == "full":
        return model_of(*VARIANTS), None
    model = model_of(*LAYERS[name])
    return model, policy_of(name, model, budget)


every_case = pytest.mark.parametrize("name", grouped(["full", *LAYERS]))


def tokens_of(model, prompts, **options):
    return [x.tokens for x in kvlab.generate(model, prompts, **GREEDY | options).outputs]


def without_a_cache(model, prompt, count=6):
    row = np.zeros((1, 64), np.int32)
    row[0, : len(prompt)] = prompt
    for end in range(len(prompt), len(prompt) + count):
        row[0, end] = forward(model, row)[0, end - 1].argmax()
    return row[0, len(prompt) : len(prompt) + count].tolist()


def in_a_loop(model, policy, *pieces):
    """Reads each list as a prompt, and decodes for each number. Returns the last tokens decoded."""
    cache = model.init_cache(1, 64, policy=policy)
    for piece in pieces:
        if isinstance(piece, list):
            ids = np.int32([np.arange(32) >= 32 - len(piece)])  # padded on the left
            logits, cache = kvlab.prefill(
                model, np.pad(piece, (32 - len(piece), 0))[None], cache, ids
            )
            continue
        tokens = []
        for _ in range(piece):
            tokens.append(int(logits.argmax()))
            logits, cache = kvlab.decode_step(model, logits.argmax(axis=1), cache)
    return tokens


@every_case
def test_while_nothing_is_evicted_a_turn_and_a_document_equal_one_prompt(name):
    model, policy = case(name, BUDGET)
    first = kvlab.generate(model, [TEXT[0][:3]], policy=policy, return_cache=True, **GREEDY)
    whole = TEXT[0][:3] + first.outputs[0].tokens + TEXT[1][:5]
    expected = [without_a_cache(model, whole)]
    assert tokens_of(model, [TEXT[1][:5]], cache=first.cache) == expected
    assert tokens_of(model, [whole[9:]], document=whole[:9], policy=policy) == expected


@every_case
def test_past_the_budget_generate_equals_a_loop_of_ones_own(name):
    model, policy = case(name, BUDGET)
    first = kvlab.generate(model, [TEXT[0]], policy=policy, return_cache=True, **GREEDY)
    assert first.outputs[0].tokens == in_a_loop(model, policy, TEXT[0], 6)
    second = kvlab.generate(model, [TEXT[1][:9]], cache=first.cache, **GREEDY)
    assert second.outputs[0].tokens == in_a_loop(model, policy, TEXT[0], 6, TEXT[1][:9], 6)
    assert second.peak_cache_tokens == (50 if name in ("full", "dynts") else BUDGET)
    asked = tokens_of(model, [TEXT[1][:9]], document=TEXT[0], policy=policy)
    assert asked == [in_a_loop(model, policy, TEXT[0], TEXT[1][:9], 6)]


@every_case
def test_refilled_rows_equal_each_prompt_alone(name):
    model, policy = case(name, BUDGET)
    prompts, limits = (
        [x[:n] for x, n in zip(TEXT, (30, 3, 28, 9, 1, 29), strict=True)],
        [9, 2, 30, 1, 5, 7],
    )
    options = {"policy": policy, "temperature": 0.8, "ignore_eos": True}
    together = kvlab.generate(model, prompts, max_new_tokens=limits, batch_size=2, **options)
    for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        alone = kvlab.generate(model, [prompt], max_new_tokens=limit, streams=[index], **options)
        assert together.outputs[index] == alone.outputs[0]
        assert len(alone.outputs[0].tokens) == limit


@pytest.fixture
def model():
    return model_of("gqa", "gdn")


in_one_process = pytest.mark.xdist_group("reuse")


@in_one_process
def test_a_cache_is_not_consumed_and_its_rows_follow_the_prompts(model):
    prompts = [TEXT[0][:4], TEXT[1][:20], TEXT[2][:9]]
    first = kvlab.generate(
        model, prompts, max_new_tokens=[2, 40, 5], batch_size=2, return_cache=True, ignore_eos=True
    )
    cache, turn = first.cache, TEXT[3][:3]
    expected = [
        without_a_cache(model, x + y.tokens + turn, 1)
        for x, y in zip(prompts, first.outputs, strict=True)
    ]
    once = functools.partial(tokens_of, model, max_new_tokens=1)
    assert once([turn] * 3, cache=cache) == once([turn] * 3, cache=cache) == expected
    assert once([turn] * 2, cache=cache.take([2])) == [expected[2]] * 2
    assert once([turn] * 3, cache=cache.put([0], cache.take([1]))) == [expected[1], *expected[1:]]
    assert once([turn] * 3, cache=jax.tree.map(lambda x: x + 0, cache)) == expected


@in_one_process
def test_a_row_grows_for_a_longer_prompt_that_comes_later(model):
    prompts = [TEXT[0][:3], TEXT[1][:2], (TEXT[2] * 7)[:200]]
    found = tokens_of(model, prompts, max_new_tokens=[6, 3, 2], batch_size=2)
    assert found[0] == without_a_cache(model, prompts[0])
    assert found[2] == tokens_of(model, prompts[2:], max_new_tokens=2)[0]


@in_one_process
def test_samples_of_one_prompt_share_its_prefill(model, monkeypatch):
    read, original = [], Runner.prefill
    monkeypatch.setattr(
        Runner, "prefill", lambda *x, **y: read.append(len(x[1])) or original(*x, **y)
    )
    options = {"temperature": 1.0, "max_new_tokens": [9, 5, 4, 3, 2]}
    found = tokens_of(model, [TEXT[0]] * 5, batch_size=2, **options)
    assert read == [1, 1]  # for the first batch, and for all later rows
    assert len({tuple(x[:2]) for x in found}) > 1
    assert (
        found[3] == tokens_of(model, [TEXT[0]], temperature=1.0, max_new_tokens=3, streams=[3])[0]
    )


@in_one_process
def test_the_repetition_penalty_covers_earlier_turns(model):
    options = {"repetition_penalty": 50.0, "max_new_tokens": 20}
    first = kvlab.generate(model, [TEXT[0]], return_cache=True, ignore_eos=True, **options)
    whole = TEXT[0] + first.outputs[0].tokens + [7]
    assert tokens_of(model, [[7]], cache=first.cache, **options) == tokens_of(
        model, [whole], **options
    )


@in_one_process
def test_a_stop_string_ends_the_cache_where_it_ends_the_text(model):
    tokens = tokens_of(model, [TEXT[0]], max_new_tokens=20)[0]
    index = next(i for i, x in enumerate(tokens) if 32 < x < 127)
    result = kvlab.generate(
        model,
        [TEXT[0]],
        stop=chr(tokens[index]),
        return_cache=True,
        ignore_eos=True,
        max_new_tokens=20,
    )
    assert result.cache.next_position.tolist() == [30 + index + 1]


@in_one_process
def test_a_cache_that_does_not_fit_is_refused_and_stays_usable(model):
    policy = kvlab.H2O(budget=0.5)
    cache = kvlab.generate(
        model, [[1]], document=TEXT[0], policy=policy, return_cache=True, **GREEDY
    ).cache
    expected = tokens_of(model, [[2]], cache=cache)
    other = random_model(model.config, seed=1)
    short = jax.tree.map(lambda x: x, model)
    short.config = replace(model.config, max_positions=40)
    for call, message in [
        (lambda: tokens_of(other, [[2]], cache=cache), "another model"),
        (lambda: kvlab.decode_step(other, np.array([2]), cache), "another model"),
        (
            lambda: tokens_of(model_of("mla", "gdn"), [[2]], cache=replace(cache, record=None)),
            "another model",
        ),
        (lambda: tokens_of(model, [[2]], cache=cache, policy=kvlab.H2O(budget=9)), "kept by H2O"),
        (lambda: tokens_of(short, [[2] * 9], cache=cache), "past the model's context of 40"),
        (lambda: tokens_of(model, [[2]] * 3, cache=cache.take([0, 0])), "2 rows"),
        (lambda: tokens_of(model, [[2]], cache=cache, document=[1]), "not both"),
        (lambda: tokens_of(model, [[2]], max_new_tokens=[1, 2]), "2 max_new_tokens for 1"),
        (lambda: cache.take([1]), "rows from 0 to 0"),
    ]:
        with pytest.raises(kvlab.KvlabError, match=message):
            call()
    assert cache.policy.budget == 15
    assert tokens_of(model, [[2]], cache=cache, policy=policy) == expected
