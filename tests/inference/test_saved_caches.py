"""A cache that was saved and loaded gives what the original gives, or is refused with the cause."""

import enum
import errno
import io
import json
import os
import stat
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.attention import Attention, Format, register
from kvlab.checkpoints.caches.folder import MANIFEST, manifest_checksum
from kvlab.configs.cache_dtypes import FORMATS
from kvlab.io import files
from kvlab.model.building import abstract_model
from kvlab.model.cache import record_of, recorded
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.retention.base import POLICIES
from kvlab.retention.policies.scorer import save_scorer
from tests.cli.support import run, run_json
from tests.inference.test_conversations import (
    DROPS_THINKING,
    THOUGHT,
    held,
    ids,
    model_that_replies,
)
from tests.inference.test_reuse import TEXT, model_of
from tests.pods.support import finish, start
from tests.retention.test_learned import random_scorer
from tests.support import assert_same_arrays, files_in, random_model, small_config

pytestmark = pytest.mark.xdist_group("conversations")
FIXTURES = Path(__file__).parents[1] / "fixtures" / "cache-1"
CHATTY = model_that_replies(THOUGHT, DROPS_THINKING)
SCORED = {"max_new_tokens": 8, "logprobs": True}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reloaded(cache):
    kvlab.save(cache, "a.kv")
    return kvlab.load_cache("a.kv")


def answers(model, prompts, **options):
    return kvlab.generate(model, prompts, **SCORED | options).outputs


def refused(message, function=kvlab.load_cache, *arguments, **options):
    with pytest.raises(kvlab.KvlabError, match=message):
        function(*arguments or ["a.kv"], **options)


def test_a_prompt_after_a_saved_document_is_a_question_on_it():
    options = SCORED | {"return_cache": True}
    cache = reloaded(kvlab.read_document(CHATTY, "a b "))
    assert held(cache) == "user a b"
    found, expected = (
        kvlab.generate(CHATTY, "c", **options | x) for x in ({"cache": cache}, {"document": "a b "})
    )
    assert found.outputs == expected.outputs
    assert answers(CHATTY, "a", cache=reloaded(found.cache)) == answers(
        CHATTY, "a", cache=expected.cache
    )
    chat = kvlab.chat(CHATTY, ["b", "/reset", "c"], cache=cache, max_new_tokens=8)
    assert held(chat.cache) == held(expected.cache)
    refused("read the document with --raw", answers, CHATTY, [ids("c")], cache=cache)
    refused("not messages", answers, CHATTY, [[{"role": "user", "content": "c"}]], cache=cache)
    refused("--system opens", kvlab.chat, CHATTY, "c", cache=cache, system="a")
    refused("A chat has one row", kvlab.chat, CHATTY, "c", cache=cache.take([0, 0]))
    raw = reloaded(kvlab.read_document(CHATTY, "a b ", raw=True))
    assert answers(CHATTY, " c", cache=raw) == answers(CHATTY, " c", document="a b ", raw=True)


def test_a_saved_chat_keeps_the_cache_that_its_template_rewinds_to():
    cache = kvlab.chat(CHATTY, ["a", "b"], max_new_tokens=8).cache
    loaded = reloaded(cache)
    assert loaded.nbytes == cache.nbytes > sum(x.nbytes for x in jax.tree.leaves(cache))
    assert answers(CHATTY, "c", cache=reloaded(loaded)) == answers(CHATTY, "c", cache=cache)
    assert reloaded(cache.take([0, 0])).nbytes == cache.take([0, 0]).nbytes


def test_another_model_is_refused():
    cache, arrays = reloaded(kvlab.read_document(CHATTY, "a b ")), named_arrays(CHATTY)

    def changed(tokenizer=CHATTY.tokenizer, weights=arrays, **settings):
        return with_arrays(abstract_model(replace(CHATTY.config, **settings), tokenizer), weights)

    definition = CHATTY.tokenizer.definition.replace('"hmm"', '"umm"')
    one_weight = arrays | {"embedding": arrays["embedding"].at[9, 9].add(1)}
    others = {
        "weights differ": changed(weights=one_weight),
        "dtype is 'float32', not 'bfloat16'": changed(dtype="bfloat16"),
        "residual_scale is 1.0, not 0.5": changed(residual_scale=0.5),
        "tokenizer differs": changed(replace(CHATTY.tokenizer, definition=definition)),
        "num_layers is 1, not 2": random_model(small_config(attention="gqa")),
    }
    for cause, other in others.items():
        refused(f"another model.*{cause}", kvlab.decode_step, other, [1], cache)
    refused("another model", kvlab.chat, others["weights differ"], "c", cache=cache)
    assert answers(changed(), "c", cache=cache) == answers(CHATTY, "c", cache=cache)


def test_a_cache_from_jit_is_saved_only_once_a_step_has_recorded_its_model():
    cache = jax.jit(lambda x: x)(kvlab.read_document(CHATTY, "a b "))
    refused("outside jax.jit", kvlab.save, cache, "a.kv")
    cache = reloaded(kvlab.decode_step(CHATTY, [1], cache)[1])
    other = random_model(CHATTY.config, seed=1)
    refused("another model.*weights differ", kvlab.decode_step, other, [1], cache)


def test_a_damaged_or_newer_cache_is_refused():
    refused("Found no saved cache")
    kvlab.save(CHATTY.init_cache(1, 32), "a.kv")
    for path, content in files_in(Path("a.kv")).items():
        flipped = content.replace(b"32", b"33") if path.name == MANIFEST else content[:-1] + b"\1"
        for damaged in (content[: len(content) // 2], b"", flipped):
            path.write_bytes(damaged)
            refused(f"{path.name} is damaged")
        path.unlink()
        refused(f"has no {MANIFEST}|{path.name} is missing")
        path.write_bytes(content)
    text = (path := Path("a.kv", MANIFEST)).read_text()
    path.write_text(json.dumps(json.loads(text), sort_keys=True), "utf-8-sig")
    assert kvlab.load_cache("a.kv").capacities == (32,)
    path.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    refused("version 2.*upgrade")
    content = files.read_versioned(path, 2)
    del content["sha256"]
    content["cache"] = {"type": "os.system", "command": "true"}
    files.write_versioned(path, content | {"sha256": manifest_checksum(content)}, 1)
    refused("cannot read.*os.system")


@pytest.mark.parametrize("failing", ["write_bytes", "replace"])
def test_a_failed_save_leaves_the_earlier_one(failing, monkeypatch):
    first, second = CHATTY.init_cache(1, 32), kvlab.read_document(CHATTY, "a b ")
    kvlab.save(first, "a.kv")
    original = getattr(Path, failing)

    def fail(path, argument):
        if failing == "replace" and argument != Path("a.kv", MANIFEST):  # the very last step
            return original(path, argument)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, failing, fail)
        refused("No space left", kvlab.save, second, "a.kv")
    assert_same_arrays(kvlab.load_cache("a.kv"), first)
    Path("a.kv/notes.txt").write_text("mine")
    assert_same_arrays(reloaded(second), second)
    assert sorted(x.suffix for x in Path("a.kv").iterdir()) == [".json", ".safetensors", ".txt"]
    Path("a.kv", MANIFEST).unlink()
    refused("not a saved cache", kvlab.save, first, "a.kv")
    refused("not a saved cache", kvlab.save, first, "a.kv/notes.txt")


@pytest.mark.parametrize("mask", [0o002, 0o077])
def test_the_files_follow_the_umask(mask):
    cache, before = CHATTY.init_cache(1, 32), os.umask(mask)
    try:
        kvlab.save(cache, "a.kv")
    finally:
        os.umask(before)
    assert stat.S_IMODE(Path("a.kv").stat().st_mode) == 0o777 & ~mask
    assert {stat.S_IMODE(x.stat().st_mode) for x in Path("a.kv").iterdir()} == {0o666 & ~mask}


def test_arrays_on_the_host_stay_there_and_can_be_written(monkeypatch):
    cache = kvlab.read_document(CHATTY, "a b ")
    layer = replace(cache.layers[0], parts=jax.tree.map(np.array, cache.layers[0].parts))
    (loaded,) = reloaded(recorded(replace(cache, layers=(layer,)), record_of(cache))).layers
    assert_same_arrays(loaded, layer)
    assert all(type(x) is np.ndarray and x.flags.writeable for x in loaded.parts.values())
    assert isinstance(loaded.lengths, jax.Array)
    monkeypatch.setattr("kvlab.model.memory.host_memory", lambda: 100)
    monkeypatch.setattr("kvlab.model.memory.device_memory", lambda _: 1e9)
    refused("host memory")


@pytest.mark.slow
def test_a_learned_cache_needs_its_scorer(monkeypatch):
    model = model_of("gqa")
    save_scorer(scorer := random_scorer(model, [[1, 3]]), Path("scorer"))
    policy = kvlab.Learned(budget=0.5, predictor="scorer")
    cache = reloaded(kvlab.read_document(model, TEXT[0], policy=policy, cache_dtype="int8"))
    assert cache.policy == replace(policy, budget=15)
    expected = answers(model, [TEXT[1]], document=TEXT[0], policy=policy, cache_dtype="int8")
    assert answers(model, [TEXT[1]], cache=cache, policy=policy) == expected
    with monkeypatch.context() as patch:
        patch.chdir("scorer")
        assert kvlab.load_cache("../a.kv").policy.predictor == str(Path.cwd())
    save_scorer(replace(scorer, decay=scorer.decay + 1), Path("scorer"))
    refused("scorer in .* has changed")
    Path("scorer").rename("elsewhere")
    refused("needs the scorer")


class Total(NamedTuple):
    value: jax.Array


class RunningTotal(Attention):
    def init_cache(self, batch, capacity):
        return Total(jnp.zeros((batch, self.config.width)))

    def __call__(self, x, context, cache=None):
        sums = cache.value[:, None] + jnp.cumsum(x * (context.segment_ids != 0)[..., None], 1)
        return 0.1 * sums, Total(sums[:, -1])


class Sign(enum.Enum):
    UP, DOWN = 1, -1


@dataclass(frozen=True, kw_only=True)
class Noisy(kvlab.retention.Policy):
    sign: Sign = Sign.UP
    limits_of_noise: tuple[float, float] = (0, np.inf)

    def begin(self, model, batch):
        return Total(jax.random.key(3))

    def score(self, slots):
        noise = jax.random.uniform(slots.memory.value, slots.positions.shape[2:])
        return self.sign.value * slots.positions * noise.clip(*self.limits_of_noise)


class Float8(Format):
    def encode(self, x):
        return x.astype(jnp.float8_e4m3fn)

    def decode(self, stored):
        return stored.astype(jnp.float32)


@pytest.mark.slow
def test_a_users_variant_policy_and_format_in_a_users_loop(monkeypatch):
    register("running-total")(RunningTotal)
    model, policy = model_of("running-total", "gqa"), Noisy(budget=8, sign=Sign.DOWN)
    monkeypatch.setitem(FORMATS, "float8", Float8)
    cache = model.init_cache(2, 8, policy=policy, cache_dtype="float8")
    logits, cache = kvlab.prefill(model, np.array(TEXT[:2]), cache)
    _, cache = kvlab.decode_step(model, logits.argmax(-1), cache)
    refused("register", kvlab.save, cache, "a.kv")
    monkeypatch.setitem(POLICIES, "noisy", Noisy)
    loaded = reloaded(reloaded(cache))
    assert loaded.policy == policy
    np.testing.assert_array_equal(loaded.record.tokens, record_of(cache).fetched().tokens)
    mixed = loaded.put([1], cache.take([1]))
    expected, *found = (kvlab.decode_step(model, [1, 2], x)[0] for x in (cache, loaded, mixed))
    np.testing.assert_array_equal(found, [expected] * 2)
    monkeypatch.setitem(FORMATS, "float8", FORMATS["int8"])
    refused("cache format float8 has changed")
    del FORMATS["float8"]
    refused("format 'float8', which is not registered.*--plugin")
    monkeypatch.setitem(FORMATS, "float8", Float8)
    monkeypatch.setitem(POLICIES, "noisy", Edited)
    refused("policy noisy has changed")
    del POLICIES["noisy"]
    refused("policy 'noisy', which is not registered.*--plugin")
    POLICIES["noisy"] = Noisy


class Edited(Noisy):
    def score(self, slots):
        return slots.positions


@pytest.mark.slow
def test_the_commands_go_on_from_a_saved_cache_in_another_process(capsys, monkeypatch):
    kvlab.save(model := model_of("gqa"), "m")
    Path("manual.txt").write_text(text := "The key is under the mat.\n")
    common, sampled = ("--model", "m"), ("--temperature", 1, "--max-new-tokens", 6)
    reading = ("read", *common, "--document", "manual.txt", "--out")
    assert "not a saved cache" in run(capsys, *reading, "m", status=2).err
    assert run_json(capsys, *reading, "a.kv")["tokens"] == len(text)
    flags = ("generate", *common, *sampled, "--cache", "a.kv", "--prompt", "Where?", "--json")
    (found,) = json.loads(finish(start("-m", "kvlab", *flags))[0])["outputs"]
    options = {"temperature": 1, "max_new_tokens": 6}
    assert found["tokens"] == answers(model, "Where?", document=text, **options)[0].tokens
    whole = kvlab.chat(model, ["Where?", "Why?"], cache=kvlab.load_cache("a.kv"), **options)
    for turn in whole.turns:
        monkeypatch.setattr(sys, "stdin", io.StringIO(turn.prompt))
        found = run_json(capsys, "chat", *common, *sampled, "--cache", "a.kv", "--out", "a.kv")
        assert [x["tokens"] for x in found["turns"]] == [turn.tokens]


@pytest.mark.slow
def test_caches_of_version_1_open_and_answer(monkeypatch):
    """Between them they hold each kind of layer and policy state, so a renamed field fails."""
    monkeypatch.chdir(FIXTURES)
    caches = {x.name: kvlab.load_cache(x) for x in Path().glob("*.kv")}
    names = {x.policy.name for x in caches.values()}
    assert names == {"dynts", "learned", "expected-attention", "retrieval"}
    assert caches["retrieval.kv"].spec.small
    assert caches["retrieval.kv"].host_bytes
    (found,) = answers(kvlab.load("model"), "b", cache=caches["chat.kv"])
    expected = json.loads(Path("expected.json").read_text())
    assert found.tokens == expected["tokens"]
    np.testing.assert_allclose(found.logprobs, expected["logprobs"], atol=1e-3)
