"""Prompts, documents and answers at the end of a model's context, and texts far beyond it."""

import numpy as np
import pytest

import kvlab
from kvlab.data.tokenizers import ByteTokenizer
from kvlab.inference.context import answer_room, attention_span
from kvlab.model.building import abstract_model
from tests.cli.support import run
from tests.support import random_model, trainable_config

pytestmark = pytest.mark.xdist_group("context")
MODEL = random_model(trainable_config(max_positions=24))
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True}


def test_an_answer_stops_at_the_context_and_says_so(capsys, monkeypatch):
    prompts = ["a" * 20, "b" * 12, "c" * 24]
    stopped = kvlab.generate(MODEL, prompts, **OPTIONS).outputs
    found = [(len(x.tokens), x.finish_reason) for x in stopped]
    assert found == [(4, "context"), (12, "length"), (1, "context")]
    further = kvlab.generate(MODEL, [*prompts[:2], "c" * 30], extrapolate=True, **OPTIONS).outputs
    assert [len(x.tokens) for x in further] == [12] * 3
    assert further[0].tokens[:4] == stopped[0].tokens
    monkeypatch.setattr(kvlab, "load", lambda *_, **__: MODEL)
    flags = ["--model", "m", "--ignore-eos", *(f"--prompt={x}" for x in prompts)]
    assert "2 of 3 answers stopped" in run(capsys, "generate", *flags, "--max-new-tokens", 12).err


@pytest.mark.parametrize(
    ("call", "subject"),
    [
        (lambda: kvlab.generate(MODEL, ["a", "a" * 25]), "Prompt 2"),
        (lambda: kvlab.generate(MODEL, "a", document="a" * 25), "The document"),
        (lambda: kvlab.generate(MODEL, "a" * 5, document="a" * 20), "Prompt 1"),
        (lambda: kvlab.prefill(MODEL, np.ones((1, 25), int), MODEL.init_cache(1, 1)), "This step"),
    ],
)
def test_a_prompt_past_the_context_is_refused(call, subject):
    with pytest.raises(kvlab.KvlabError, match=f"{subject} reaches token 25.* 24.*--extrapolate"):
        call()


def test_moved_sinks_pass_the_context_only_while_attention_spans_less():
    policy = kvlab.StreamingLLM(budget=16, by_slot=True)
    assert (attention_span(policy, 100, 8), attention_span(policy, 100, 100)) == (24, 100)
    assert answer_room(MODEL, policy, 20, False) == np.inf
    assert answer_room(MODEL, kvlab.StreamingLLM(budget=30, by_slot=True), 20, False) == 4


def test_learned_positions_cannot_extrapolate():
    model = abstract_model(trainable_config(positions="learned"), ByteTokenizer())
    assert answer_room(model, None, 10, True) == 6


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (2_000_000, {}, "2,000,000 bytes.*past the model's context of 24"),
        (20_000_000, {"extrapolate": True}, "at most 16,777,216"),
        (2_000_000, {"extrapolate": True}, "needs at least"),
    ],
)
@pytest.mark.parametrize("kind", ["document", "prompt"])
def test_a_huge_text_is_refused_from_its_start(monkeypatch, size, options, message, kind):
    read, encode = [], ByteTokenizer.encode
    monkeypatch.setattr(ByteTokenizer, "encode", lambda *x: read.append(len(x[1])) or encode(*x))
    monkeypatch.setenv("KVLAB_MEMORY_GB", "0.05")
    texts = {"prompts": "a" * size} if kind == "prompt" else {"prompts": "?", kind: "a" * size}
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.generate(MODEL, **texts, **options)
    assert sum(read) < 200_000


def test_a_huge_file_is_refused_unread(capsys, tmp_path):
    with (path := tmp_path / "a.txt").open("wb") as file:
        file.truncate(10**8)
    flags = ("--model", "m", "--prompt", "?", "--document", path)
    assert "100,000,000 bytes" in run(capsys, "generate", *flags, status=2).err
