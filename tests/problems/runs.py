"""A tiny model with problems in the working folder, and a stand-in for its decoding."""

import json
from pathlib import Path

import pytest

from kvlab.inference import answering
from kvlab.inference.requests import CacheUsage, Result
from kvlab.inference.text import Output
from tests.checkpoints.huggingface import cases
from tests.support import random_tokens, write_word_tokenizer

WORDS = ["<end>", "</think>", "<b>", *map(str, range(26))]
TRAIN = ("train-dynts", "--model", "model", "--data", "problems.jsonl", "--out", "predictor")


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A tiny model of the R1 distils' family, with problems and given traces. Two are unusable."""
    monkeypatch.chdir(tmp_path)
    cases.write_folder(
        Path("model"), cases.published_config("qwen2"), cases.recorded_tensors("qwen2")
    )
    write_word_tokenizer(Path("model"), WORDS)
    write_lines("problems.jsonl", [{"problem": f"<b> {n}", "answer": n or ""} for n in range(24)])
    thoughts = (" ".join(map(str, row)) for row in random_tokens(24, 20, vocab_size=26))
    write_lines(
        "given.jsonl", [{"response": f"{x} </think> {max(n, 2)}"} for n, x in enumerate(thoughts)]
    )


def replace_decoding(monkeypatch, reply, finish_reason="stop"):
    """Answers with the tokens `reply(prompt)`. Returns a list that gains each (policy, prompt)."""
    asked = []

    def generate(engine, requests):
        for request in requests:
            asked.append((engine.spec.policy, request.prompt.tolist()))
            tokens = reply(request.prompt.tolist())
            text = engine.model.tokenizer.decode(tokens[: -1 if finish_reason == "stop" else None])
            yield [(request, Result(Output(text, tokens, finish_reason), CacheUsage()))], None

    monkeypatch.setattr(answering, "_generate", generate)
    return asked
