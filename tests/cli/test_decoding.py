"""`chat`, and the flags and reports of the commands that decode."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import kvlab
from tests.cli.support import run, run_json
from tests.support import TEXT, random_model, trainable_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("decoding"),
    pytest.mark.usefixtures("workplace"),
]
MODEL = random_model(trainable_config(max_positions=128, tie_embeddings=False))
COMMON = ("--model", "m", "--policy", "h2o", "--budget", 16)
POLICY = kvlab.H2O(budget=16)


@pytest.fixture(autouse=True)
def loads_the_model(monkeypatch):
    monkeypatch.setattr(kvlab, "load", lambda *_, **__: MODEL)


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_a_piped_chat_survives_refused_turns_and_starts_over(capsys, monkeypatch):
    first = kvlab.generate(MODEL, "Hello", policy=POLICY, max_new_tokens=6, return_cache=True)
    second = kvlab.generate(MODEL, "More", cache=first.cache, max_new_tokens=6)
    lines = [b"\xef\xbb\xbfHello\r", b"", b"x" * 200, b"\xff", b"More", b"/reset", b"Hello"]
    pipe(monkeypatch, b"\n".join(lines))
    result = run_json(capsys, "chat", *COMMON, "--max-new-tokens", 6)
    one, two = first.outputs[0].tokens, second.outputs[0].tokens
    assert [x["tokens"] for x in result["turns"]] == [one, [], [], two, [], one]
    assert "past the model's context" in result["turns"][1]["error"]
    assert "not valid Unicode" in result["turns"][2]["error"]
    assert (result["peak_cache_tokens"], result["cache_bytes"]) == (16, second.cache_bytes)
    pipe(monkeypatch, b"Hello\n")
    printed = run(capsys, "chat", *COMMON, "--max-new-tokens", 6)
    assert printed.out == first.outputs[0].text + "\n"
    assert f"cache_bytes {first.cache_bytes:,}" in printed.err
    pipe(monkeypatch, "čtyř\n".encode("cp1250"))
    result = run_json(capsys, "chat", *COMMON, "--max-new-tokens", 6, "--encoding", "cp1250")
    assert [x["prompt"] for x in result["turns"]] == ["čtyř"]


def test_each_reply_has_its_own_random_numbers_and_ctrl_c_keeps_the_turns():
    def turns():
        yield from ("Hello", "/reset", "Hello")
        raise KeyboardInterrupt

    options = {"policy": POLICY, "max_new_tokens": 6, "temperature": 5.0}
    first, _, again = kvlab.chat(MODEL, turns(), **options).turns
    assert first.tokens != again.tokens
    assert kvlab.chat(MODEL, "Hello", **options).turns == [first]


def test_a_system_message_opens_the_conversation_once(monkeypatch):
    template = "{% for x in messages %}{{ x.role[0] }}:{{ x.content }};{% endfor %}a:"
    monkeypatch.setattr(type(MODEL.tokenizer), "chat_template", template)
    result = kvlab.chat(MODEL, ["Hi", "So"], system="Be", policy=POLICY, max_new_tokens=2)
    first, second = result.turns
    expected = [*f"s:Be;u:Hi;a:{first.text};u:So;a:".encode(), *second.tokens]
    assert result.cache.record.tokens[0].tolist() == expected


@pytest.mark.parametrize(
    ("flags", "message"), [("--system a", "chat template"), ("--top-p 2", "top_p")]
)
def test_a_chat_refuses_a_bad_setting_before_it_reads(capsys, flags, message):
    assert message in run(capsys, "chat", *COMMON, *flags.split(), status=2).err


def test_generate_takes_a_document_and_a_share_and_gives_logprobs(capsys):
    Path("notes.txt").write_text(TEXT[:64])
    flags = ("generate", *COMMON[:-1], 0.25, "--document", "notes.txt", "--logprobs")
    flags += ("--prompt", "Line", "--max-new-tokens", 6)
    expected = kvlab.generate(
        MODEL, "Line", document=TEXT[:64], policy=POLICY, max_new_tokens=6, logprobs=True
    )
    logprobs = expected.outputs[0].logprobs
    np.testing.assert_allclose(run_json(capsys, *flags)["outputs"][0]["logprobs"], logprobs)
    printed = run(capsys, *flags)
    assert f"{logprobs[0]:.4f}" in printed.out
    assert f"budget 16: cache_bytes {expected.cache_bytes:,}, peak_cache_bytes" in printed.err


def test_perplexity_prints_the_kl_divergence_and_the_policy(capsys):
    flags = ("eval", "perplexity", *COMMON[:-1], 0.5, "--data", "text.txt")
    flags += ("--context", 32, "--max-tokens", 64)
    expected = kvlab.perplexity(
        MODEL, "text.txt", policy=POLICY, kl=True, context=32, max_tokens=64
    )
    assert run_json(capsys, *flags, "--reference", "m")["kl"] == pytest.approx(expected.kl)
    printed = run(capsys, *flags, "--kl").out
    assert f"{expected.kl:.4g} nats" in printed
    policy = "Policy h2o (sinks=0, allocation=uniform), budget 16"
    assert f"{policy}: cache_bytes {expected.cache_bytes:,}" in printed


def test_a_sweep_tells_settings_apart_and_saves_them(capsys):
    Path("a.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "#### 2"}))
    Path("a.yaml").write_text("policy: [h2o:window=2,sinks=1, h2o]\nbudget: [0.5]\n")
    flags = ("--config", "a.yaml", "--data", "a.jsonl", "--max-new-tokens", 3, "--out", "out")
    printed = run(capsys, "eval", "reasoning", "--model", "m", *flags, "--instruction", "Go").out
    for text in (printed, Path("out/report.html").read_text()):
        assert "h2o:sinks=1,window=2" in text
        assert "h2o:sinks=0,window=None" in text
    assert "peak_cache_bytes" in printed
    saved = [json.loads(x.read_text()) for x in Path("out/policies").iterdir()]
    assert {(x["budget"], x["policy_settings"]["window"]) for x in saved} == {(0.5, 2), (0.5, None)}


@pytest.mark.parametrize("budget", ["1.5", "1.000", "nan", "0,25", "25%"])
def test_a_budget_is_a_count_or_a_share(capsys, budget):
    assert "such as 0.25" in run(capsys, "chat", *COMMON[:-1], budget, status=2).err
