"""Byte counts, log-probabilities, budgets as shares, and what the steps compile and read."""

import re
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.attention import Attention, register
from kvlab.attention.base import VARIANTS
from kvlab.inference.step import compiled_step
from kvlab.retention import Policy
from tests.compilers.targets import kernel_names, tracing_for
from tests.data.tokenizer_cases import write_tokenizer
from tests.kernels_pallas.support import assert_close
from tests.support import compiles, forward, random_model, random_tokens, small_config

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("engine")]
TEXT = random_tokens(3, 64, vocab_size=256).tolist()
TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}<s>assistant\n"
)


@pytest.fixture(scope="module")
def model():
    return random_model(small_config(attention="gqa", num_layers=1, vocab_size=257))


def generate(model, prompts, **options):
    return kvlab.generate(model, prompts, **{"max_new_tokens": 5, "ignore_eos": True} | options)


def test_logprobs_are_the_models_own_before_any_sampling_setting(model):
    options = {"temperature": 3.0, "top_p": 0.9, "logprobs": True}
    (output,) = generate(model, [TEXT[0][:9]], **options).outputs
    logits = forward(model, np.array([TEXT[0][:9] + output.tokens]))[0, 8:-1]
    assert_close(
        output.logprobs, jax.nn.log_softmax(logits)[np.arange(5), np.array(output.tokens)], 1e-5
    )
    assert generate(model, [TEXT[0][:9]]).outputs[0].logprobs is None


def test_temperature_top_p_and_limits_compile_nothing(model):
    generate(model, [TEXT[0][:9]])
    with compiles() as compiled:
        generate(
            model, [TEXT[0][:9]], temperature=0.7, top_p=0.5, max_new_tokens=31, ignore_eos=False
        )
    assert not compiled


def test_bytes_are_counted_from_the_arrays(model):
    slot = 2 * 2 * 16 * 4 + 4  # two KV heads' keys and values, and a position
    full = generate(model, [TEXT[0][:40], TEXT[1][:3]])
    assert full.cache_bytes == 44 * slot + 4 + 4  # with its length and next position
    assert full.peak_cache_bytes == 2 * (128 * slot + 8)
    kept = generate(model, [TEXT[0][:40]], policy=kvlab.SnapKV(budget=16), return_cache=True)
    stats, queries = 2 * (4 + 4), 4 * 6 * 16 * 4  # tokens and positions by head; the last 4 queries
    assert kept.cache_bytes == 16 * (slot + stats) + queries + 8 + 6
    arrays = sum(x.nbytes for x in jax.tree.leaves(kept.cache))
    assert kept.cache.nbytes == arrays == kept.peak_cache_bytes == kept.cache_bytes
    assert (kept.policy, kept.budget, kept.policy_settings["pool"]) == ("snapkv", 16, 5)


def test_prefill_under_a_policy_frees_the_prompts_slots(model):
    empty = model.init_cache(1, 64, policy=kvlab.H2O(budget=16))
    before, (_, cache) = empty.nbytes, kvlab.prefill(model, np.array([TEXT[0]]), empty)
    assert cache.capacities == (16,)
    assert cache.nbytes < before / 3


def test_each_layer_has_its_own_capacity():
    model, tokens = random_model(small_config(attention="gqa")), random_tokens(1, 7)
    _, cache = kvlab.prefill(model, tokens[:, :6], model.init_cache(1, [20, 7]))
    logits, cache = kvlab.decode_step(model, tokens[:, 6], cache)
    assert cache.capacities == (20, 7)
    assert_close(logits, forward(model, tokens)[:, -1], 1e-5)
    with pytest.raises(kvlab.KvlabError, match="room for 7 tokens"):
        kvlab.decode_step(model, tokens[:, 6], cache)


def noting_reads(function, reads):
    def noted(x, *arguments, **options):
        reads.extend(function.__name__ for y in jax.tree.leaves(x) if isinstance(y, jax.Array))
        return function(x, *arguments, **options)

    return noted


def test_a_decode_step_reads_nothing_back(model, monkeypatch):
    cache = model.init_cache(1, 64, policy=kvlab.H2O(budget=16))
    logits, cache = kvlab.prefill(model, np.array([TEXT[0]]), cache)
    token, reads = logits.argmax(axis=1), []
    kvlab.decode_step(model, token, cache.take([0]))  # compiles
    for name in ("__array__", "__bool__", "__int__", "__buffer__", "item", "tolist"):
        monkeypatch.setattr(type(token), name, lambda *_, name=name: reads.append(name), False)
    for module in ("kvlab.model.cache", "kvlab.model.cache_record"):
        monkeypatch.setattr(f"{module}.fetch", reads.append)
    monkeypatch.setattr(type(model), "check_inputs", lambda *_: reads.append("tokens"))
    for module, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
        monkeypatch.setattr(module, name, noting_reads(getattr(module, name), reads))
    for _ in range(3):
        _, cache = kvlab.decode_step(model, token, cache)
    assert not reads


@pytest.mark.parametrize("target", ["v5e", "H100"])
def test_the_step_under_a_policy_has_its_kernels_and_donates_its_cache(target):
    model = jax.eval_shape(
        lambda: kvlab.build(small_config(attention=["gqa", "kda"], head_dim=128))
    )
    cache = jax.eval_shape(lambda x: x.init_cache(2, 256, policy=kvlab.H2O(budget=256)), model)
    with tracing_for(target) as mesh:
        traced = compiled_step.trace(model, cache, jax.ShapeDtypeStruct((2, 1), jnp.int32))
        lowered = traced.lower(lowering_platforms=(mesh.abstract_device.platform,))
    delta_rule = "delta_rule_step" if target == "v5e" else "delta_rule_scan"
    assert kernel_names(lowered) == {"decode_attention", delta_rule}
    donated = re.findall(r"tf\.aliasing_output|jax\.buffer_donor", lowered.as_text())
    assert len(donated) == len(jax.tree.leaves(cache))


def test_a_chunk_expands_what_is_filled_and_not_the_capacity(monkeypatch):
    model, expanded = random_model(small_config(attention="mla", num_layers=1, width=44)), []
    kind = type(model.blocks[0].attention)
    original = kind.expand
    monkeypatch.setattr(kind, "expand", lambda *x: expanded.append(x[2].shape[1]) or original(*x))
    tokens, cache = random_tokens(1, 384), model.init_cache(1, 8192)
    for piece in np.split(tokens, 3, axis=1):
        logits, cache = kvlab.prefill(model, piece, cache)
    assert expanded == [128, 256 + 128]  # the last two chunks share a program
    assert_close(logits, forward(model, tokens)[:, -1], 1e-5)


def test_a_share_is_each_prompts_own_number_of_tokens(model):
    prompts, kind = [TEXT[0], TEXT[1][:50]], kvlab.SnapKV
    found = generate(model, prompts, policy=kind(budget=0.3), max_new_tokens=12).outputs
    for output, prompt, budget in zip(found, prompts, (19, 15), strict=True):
        assert [output] == generate(
            model, [prompt], policy=kind(budget=budget), max_new_tokens=12
        ).outputs


def test_a_document_is_cut_before_its_question_is_seen(model):
    options = {
        "document": TEXT[0],
        "policy": kvlab.SnapKV(budget=0.25, interval=8),
        "max_new_tokens": 1,
    }
    first, second = (x.kept_share[:64] for x in generate(model, [[5, 6], [90]], **options).outputs)
    assert first == second
    assert sum(first) == 8


def test_perplexity_gives_the_kl_and_the_bytes_of_its_policy(model):
    text, policy = bytes(x % 26 + 97 for x in TEXT[0][:40]).decode(), kvlab.H2O(budget=0.25)
    tokens, other = np.array([list(text.encode())]), random_model(model.config, seed=3)

    def kl(original, logits):
        p, q = (np.float64(jax.nn.log_softmax(x)) for x in (original, logits))
        return np.sum(np.exp(p) * (p - q)) / 39

    logits, cache = kvlab.prefill(
        model, tokens[:, :1], model.init_cache(1, 40, policy=kvlab.H2O(budget=10))
    )
    decoded = [logits]
    for token in tokens.T[1:-1]:
        logits, cache = kvlab.decode_step(model, token, cache)
        decoded.append(logits)
    full, theirs = (forward(x, tokens)[0, :-1] for x in (model, other))
    score = lambda **options: kvlab.perplexity(model, [text], context=40, **options)  # noqa: E731
    kept = score(policy=policy, kl=True)
    assert kept.kl == pytest.approx(kl(full, jnp.concatenate(decoded)), rel=1e-3)
    assert (kept.policy, kept.budget, kept.cache_bytes) == ("h2o", 10, cache.nbytes)
    assert score(reference=other).kl == pytest.approx(kl(theirs, full), rel=1e-4)
    assert score(reference=other, policy=policy).kl == pytest.approx(
        kl(theirs, jnp.concatenate(decoded)), rel=1e-3
    )
    assert (score().kl, score(kl=True).kl, score().cache_bytes) == (None, 0, 39 * 260 + 8)
    with pytest.raises(kvlab.KvlabError, match="another vocabulary"):
        score(reference=random_model(small_config(num_layers=1)))


@pytest.mark.parametrize("kind", ["gpt2", "llama2", "metaspace"])
@pytest.mark.parametrize("closes_its_turn", [False, True])
def test_a_turn_and_a_question_get_the_tokens_of_the_whole_chat(tmp_path, kind, closes_its_turn):
    from kvlab.inference.prompts import encode
    from kvlab.inference.turns import encode_document, encode_turn

    tokenizer = write_tokenizer(tmp_path, kind, "$", chat_template=TURNS)
    model = jax.eval_shape(lambda: kvlab.build(small_config(vocab_size=1000), tokenizer=tokenizer))
    chat = [
        {"role": x, "content": y}
        for x, y in [("user", "Hi"), ("assistant", "ok"), ("user", "And?")]
    ]
    whole = encode(model, chat, False).tolist()
    end = [i for i, x in enumerate(whole) if x == tokenizer.eos_id][1] + closes_its_turn
    assert whole[:end] + encode_turn(model, np.array(whole[:end]), "And?", False).tolist() == whole
    document, (question,) = encode_document(model, "A text.\n", ["Why?"], False)
    assert [*document, *question] == encode(model, "A text.\nWhy?", False).tolist()


@dataclass(frozen=True, kw_only=True)
class Halving(Policy):
    needs = frozenset({"values"})

    def score(self, slots):
        assert slots.values.shape == (*slots.positions.shape[:2], 1, slots.positions.shape[2], 16)
        return slots.positions * (slots.layer + 1)

    def keep(self, slots):
        return slots.budget // 2


def test_a_policys_own_keep_holds_while_decoding(model):
    (output,) = generate(model, [TEXT[0][:4]], policy=Halving(budget=8), max_new_tokens=7).outputs
    assert np.flatnonzero(output.kept_share).tolist() == [4, 5, 6, 7, 8, 9]


def test_mistakes_in_a_policy_are_named(model):
    class Undecorated(Policy):
        decay: float = 0.5

        def score(self, slots):
            return slots.mass

    class NoNeeds(Policy):
        keeps_prompt: bool = False

        def score(self, slots):
            return slots.mass

    class Misspelt(Halving):
        needs = frozenset({"value"})

    class NoQueries(Halving):
        needs = frozenset({"queries"})

    class NotANumber(Policy):
        def score(self, slots):
            return slots.positions * jnp.nan

    for make, message in [
        (lambda: Undecorated(budget=8, decay=0.9), "Decorate it with @dataclass"),
        (lambda: Undecorated(budget=8), "Decorate it with @dataclass"),
        (lambda: Misspelt(budget=8), "Did you mean 'values'"),
        (lambda: NoNeeds(budget=8), "lists it in `needs`"),
        (lambda: NoQueries(budget=8), "queries_kept"),
        (lambda: NotANumber(budget=8), "NotANumber.score gave NaN"),
        (lambda: kvlab.H2O(budget=1.5), "whole number"),
        (lambda: kvlab.H2O(budget=0.5, beyond_prompt=True), "--beyond-prompt"),
    ]:
        with pytest.raises(kvlab.KvlabError, match=message):
            generate(model, [TEXT[0][:20]], policy=make())


def test_a_cache_that_the_caller_edits_is_read_anew(model):
    tokens = np.array([TEXT[0][:32]])
    expected = forward(model, tokens)[:, -1]
    _, first = kvlab.prefill(model, tokens[:, :24], model.init_cache(1, 32))
    moved = replace(model.init_cache(1, 32), layers=first.layers, next_position=first.next_position)
    logits, full = kvlab.prefill(model, tokens[:, 24:], moved)
    assert_close(logits, expected, 1e-5)
    layers = tuple(replace(x, lengths=x.lengths - 8) for x in full.layers)
    rewound = replace(full, layers=layers, next_position=full.next_position - 8)
    assert_close(kvlab.prefill(model, tokens[:, 24:], rewound)[0], expected, 1e-5)
    shifted = model.hidden_states(
        tokens[:, :24], positions=np.arange(100, 124)[None], cache=model.init_cache(1, 32)
    )
    assert_close(kvlab.prefill(model, tokens[:, 24:], shifted.cache)[0], expected, 1e-4)


def test_an_empty_cache_serves_any_model_of_its_shape(model):
    other, tokens = random_model(model.config, seed=3), np.array([TEXT[0][:24]])
    logits, _ = kvlab.prefill(other, tokens, model.init_cache(1, 32))
    assert_close(logits, forward(other, tokens)[:, -1], 1e-5)


def test_the_repetition_penalty_covers_a_loop_of_ones_own_or_is_refused(model):
    _, cache = kvlab.prefill(model, np.array([TEXT[0][:24]]), model.init_cache(1, 32))
    _, cache = kvlab.decode_step(model, jnp.array([9]), cache)
    result = generate(model, [[7]], cache=cache, repetition_penalty=50)
    assert result.prompt_tokens[0].tolist() == [*TEXT[0][:24], 9, 7]
    assert result.outputs == generate(model, result.prompt_tokens, repetition_penalty=50).outputs
    with pytest.raises(kvlab.KvlabError, match="repetition_penalty=1"):
        generate(model, [[7]], cache=jax.tree.map(jnp.copy, cache), repetition_penalty=50)


@pytest.mark.parametrize("shape", [lambda *_: (), lambda batch, capacity: (batch, capacity)])
def test_a_variant_whose_state_has_no_rows_or_grows_is_refused(shape):
    @register("counting")
    class Counting(Attention):
        def init_cache(self, batch, capacity):
            return jnp.zeros(shape(batch, capacity))

        def __call__(self, x, context, cache=None):
            return x, cache

    try:
        with pytest.raises(kvlab.KvlabError, match="Give each array a batch axis"):
            generate(random_model(small_config(attention=["counting", "gqa"])), [[1, 2]])
    finally:
        del VARIANTS["counting"]


@dataclass(frozen=True, kw_only=True)
class Lopsided(Policy):
    """Gives one head most of the budget, as a learned policy may."""

    allocation: str = "head"

    def score(self, slots):
        return slots.tokens

    def budget_shares(self, model):
        return [np.array([1, 7])]


@pytest.mark.parametrize(("prompt_length", "capacity"), [(60, 16), (6, 8)])
def test_under_a_policy_a_loop_of_ones_own_gives_each_head_its_budget(
    model, prompt_length, capacity
):
    policy, tokens = Lopsided(budget=16), []
    cache = model.init_cache(1, capacity, policy=policy)
    logits, cache = kvlab.prefill(model, np.array([TEXT[0][:prompt_length]]), cache)
    for _ in range(30):
        tokens.append(int(logits.argmax()))
        logits, cache = kvlab.decode_step(model, logits.argmax(-1), cache)
    expected = generate(model, [TEXT[0][:prompt_length]], policy=policy, max_new_tokens=30)
    assert tokens == expected.outputs[0].tokens
    assert cache.layers[0].head_capacities == (4, 27)


def test_under_jit_a_cache_too_small_for_its_budget_gives_nan_and_is_then_refused(model):
    empty = model.init_cache(1, 16, policy=kvlab.H2O(budget=32))
    logits, cache = jax.jit(kvlab.prefill)(model, np.array([TEXT[0][:20]]), empty)
    assert np.isnan(logits).all()
    with pytest.raises(kvlab.KvlabError, match="overflowed under"):
        kvlab.decode_step(model, np.array([1]), cache)
