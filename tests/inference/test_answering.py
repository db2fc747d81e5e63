"""Stored answers, and the command that makes them."""

import json
from pathlib import Path

import pytest

import kvlab
from tests.cli.support import run
from tests.support import random_model, trainable_config


def test_answers_to_other_prompts_are_pointed_out_once(tmp_path, caplog):
    model, data = random_model(trainable_config(max_positions=64)), tmp_path / "a.jsonl"
    for question, warnings in [("1?", 0), ("2?", 1), ("2?", 1)]:
        data.write_text(json.dumps({"question": question, "answer": 1}))
        kvlab.reasoning(model, data, instruction="", max_new_tokens=2, out=tmp_path / "out")
        assert caplog.text.count("answers to other prompts") == warnings


def test_a_stored_answer_to_other_tokens_or_past_the_context_is_set_aside(tmp_path):
    model, data = random_model(trainable_config(max_positions=64)), tmp_path / "a.jsonl"
    data.write_text(json.dumps({"question": "1?", "answer": 1}))
    options = {"instruction": "", "max_new_tokens": 2, "out": tmp_path / "out"}
    kvlab.reasoning(model, data, **options)
    (path,) = (tmp_path / "out").glob("*/full.jsonl")
    right = json.loads(path.read_text())
    for change in ({"prompt_tokens": [1, 2]}, {"tokens": [65] * 70}):
        path.write_text(json.dumps(right | change) + "\n")
        kvlab.reasoning(model, data, **options)
        assert json.loads(path.read_text())["tokens"] == right["tokens"]
    assert len(path.with_suffix(".outdated").read_text().splitlines()) == 2


@pytest.mark.parametrize("limit", ["0x2", "2e0", "02"])
def test_a_file_of_flags_takes_counts_as_a_config_does(tmp_path, capsys, monkeypatch, limit):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("question,answer,response\n" + "?,1,1\n" * 3)
    (tmp_path / "a.yaml").write_text(f"data: a.csv\nresponses: a.csv\nseed: 0x10\nlimit: {limit}")
    printed = run(capsys, "eval", "reasoning", "--config", "a.yaml", "--json")
    assert json.loads(printed.out)["problems"] == 2


@pytest.mark.slow
def test_a_resumed_run_with_offloaded_experts_has_the_same_traffic(tmp_path, monkeypatch):
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    saved = Path(__file__).parents[1] / "fixtures" / "format-2"
    options = {"instruction": "", "max_new_tokens": 3, "batch_size": 1, "expert_slots": 2}

    def traffic(out, limit):
        model, data = saved / "mixture", saved / "problems.jsonl"
        return kvlab.reasoning(model, data, limit=limit, out=tmp_path / out, **options).experts

    first, resumed = traffic("resumed", 1), traffic("resumed", 2)
    assert resumed == traffic("whole", 2)
    assert 0 < first.misses < resumed.misses
