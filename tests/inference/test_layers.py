"""Equal layers compile once, a prompt is cut layer by layer, and rows share one prefix."""

from dataclasses import dataclass

import numpy as np
import pytest

import kvlab
from kvlab.inference import runner, shared_prefix, step
from kvlab.inference.engine import Engine
from kvlab.model import block
from kvlab.retention import Policy
from tests.kernels_pallas.support import assert_close
from tests.support import compiles, forward, random_model, random_tokens, small_config

pytestmark = pytest.mark.slow
TEXT = random_tokens(4, 600, vocab_size=256)
GREEDY = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": True}


@dataclass(frozen=True, kw_only=True)
class Uneven(kvlab.H2O):
    allocation: str = "head"

    def budget_shares(self, model):
        return np.random.default_rng(0).uniform(
            0.1, 1, (len(model.blocks), model.config.gqa.num_kv_heads)
        )


def deep(layers, **settings):
    settings |= {"num_layers": layers, "vocab_size": 257, "residual_scale": 0.3}
    return random_model(small_config(**{"attention": "gqa"} | settings))


def assert_same_outputs(found, expected, atol=1e-4):
    for mine, theirs in zip(found.outputs, expected.outputs, strict=True):
        assert (mine.tokens, mine.kept_share) == (theirs.tokens, theirs.kept_share)
        np.testing.assert_allclose(mine.logprobs, theirs.logprobs, atol=atol)


def test_layers_with_their_own_budgets_share_a_program_and_prefill_holds_one_whole(monkeypatch):
    model, options = deep(12), GREEDY | {"policy": Uneven(budget=1 / 16)}
    with compiles() as compiled:
        from_host = kvlab.generate(model, [TEXT[0, :512]], **options)
    assert compiled.count("jit(whole_layer)") == 2  # for the prompt, and for decoding
    slot = 2 * 16 * 4 + 3 * 4  # a head's key and value, and its position, token and mass
    assert from_host.prefill_cache_bytes == from_host.peak_cache_bytes + 512 * 2 * slot
    assert from_host.peak_cache_bytes < 1.1 * 12 * 32 * 2 * slot
    monkeypatch.setattr(step, "_MAX_REPEATS_IN_ONE_PROGRAM", 99)
    assert_same_outputs(kvlab.generate(model, [TEXT[0, :512]], **options), from_host)


def test_layers_with_offloaded_experts_share_their_programs_too():
    model = deep(6, moe={"num_experts": 4, "top_k": 2, "width": 8})
    with compiles() as compiled:
        kvlab.generate(model, [TEXT[0, :9]], expert_slots=2, **GREEDY)
    assert 2 <= compiled.count("jit(_attend_and_route)") <= 4


def test_scoring_from_the_host_equals_the_full_pass_while_nothing_is_evicted():
    model, text = deep(6), "A sentence of some forty bytes, or nearly."
    full, kept = (
        kvlab.perplexity(model, [text], context=64, policy=x, kl=True)
        for x in (None, kvlab.StreamingLLM(budget=64))
    )
    assert (kept.loss, kept.kl) == pytest.approx((full.loss, 0), abs=1e-5)


def test_only_a_policy_that_reads_its_layers_index_compiles_for_each_layer():
    seen = []

    class ByLayer(Policy):
        def score(self, slots):
            seen.append(slots.layer)
            return slots.positions if slots.layer else -slots.positions

    cache = (model := deep(2)).init_cache(1, 8, policy=ByLayer(budget=8, sinks=0))
    _, cache = kvlab.prefill(model, TEXT[:1, :20], cache)
    kept = [sorted(np.array(x.token_positions)[0, 0, :7]) for x in cache.layers]
    assert kept == [[*range(7)], [*range(13, 20)]]
    assert [(x, type(x)) for x in seen] == [(0, int), (1, int)]


def test_long_prompts_go_a_few_rows_and_tokens_at_a_time(monkeypatch):
    monkeypatch.setattr(runner, "_PREFILL_TOKENS", 2 * 64)
    monkeypatch.setattr(block, "_TOKENS_AT_ONCE", 16)
    model = deep(1, mlp_width=20, moe={"num_experts": 4, "top_k": 2, "width": 8})
    lengths, engine = np.array([60, 9, 50]), Engine.of(model)
    logits, cache, _ = engine.prefill([x[:n] for x, n in zip(TEXT, lengths, strict=False)])
    expected = np.array(forward(model, TEXT[:3, :64]))
    assert_close(logits, expected[np.arange(3), lengths - 1], 1e-5)
    logits, _ = kvlab.decode_step(model, TEXT[np.arange(3), lengths], cache)
    assert_close(logits, expected[np.arange(3), lengths], 1e-5)


@pytest.mark.parametrize("policy", [None, kvlab.StreamingLLM(budget=128)])
def test_few_of_a_chats_turns_compile(policy):
    compiling = []
    with compiles() as compiled:
        kvlab.chat(
            deep(1),
            [f"Turn {n} " + "and so on " * (n % 3) for n in range(20)],
            policy=policy,
            max_new_tokens=24,
            on_turn=lambda _: (compiling.append(bool(compiled)), compiled.clear()),
        )
    assert 1 <= sum(compiling) <= 6


mixed_layers = pytest.mark.parametrize(
    ("settings", "cache_dtype"),
    [
        ({"attention": ["gqa", "mla", "lrkv", "kda"], "sink_logits": True}, None),
        ({"attention": ["gqa"] * 2, "window_layers": [0], "window_size": 40}, "k8v4"),
    ],
)


@mixed_layers
def test_rows_that_share_a_prefix_answer_as_with_a_copy_each(settings, cache_dtype, monkeypatch):
    model, document = deep(len(settings["attention"]), **settings), TEXT[0, :500]
    options = GREEDY | {"cache_dtype": cache_dtype, "batch_size": 3}
    questions = [x[:n] for x, n in zip(TEXT, (9, 1, 20, 4), strict=True)]

    def both():
        asked = kvlab.generate(model, questions, document=document, **options)
        return asked, kvlab.generate(
            model, [document] * 3 + [TEXT[1, :500]] * 3, temperature=1.0, **options
        )

    shared = both()
    monkeypatch.setattr(shared_prefix, "MIN_SHARED_TOKENS", 10**6)
    for found, copied in zip(shared, both(), strict=True):
        assert [x.tokens for x in found.outputs] == [x.tokens for x in copied.outputs]
        logprobs = ([x.logprobs for x in y.outputs] for y in (found, copied))
        np.testing.assert_allclose(*logprobs, atol=2e-2 if cache_dtype else 1e-4)
        assert found.cache_bytes == copied.cache_bytes
        assert found.peak_cache_bytes < 0.5 * copied.peak_cache_bytes


@mixed_layers
def test_a_single_row_does_not_copy_its_document(settings, cache_dtype, monkeypatch):
    model, questions = deep(len(settings["attention"]), **settings), [TEXT[1, :9], TEXT[2, :4]]
    cache = kvlab.read_document(model, TEXT[0, :500], cache_dtype=cache_dtype)
    found = kvlab.generate(model, questions, cache=cache, batch_size=1, **GREEDY)
    assert cache.nbytes < found.prefill_cache_bytes < 1.2 * cache.nbytes

    monkeypatch.setattr(shared_prefix, "MIN_SHARED_TOKENS", 10**6)
    copied = kvlab.generate(model, questions, cache=cache, batch_size=1, **GREEDY)
    assert copied.prefill_cache_bytes >= 2 * cache.nbytes
    assert_same_outputs(found, copied, atol=2e-2 if cache_dtype else 1e-4)
