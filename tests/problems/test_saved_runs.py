"""Answers and predictors that earlier releases saved are used again, and nothing is redone.

Both releases ran on the model in format-1/run and the problems in format-2/problems.jsonl.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import kvlab
from kvlab.train.tasks.dynts import labels
from tests.problems.runs import replace_decoding

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL, PROBLEMS = FIXTURES / "format-1" / "run", FIXTURES / "format-2" / "problems.jsonl"
OPTIONS = {"max_new_tokens": 4, "instruction": ""}


@pytest.fixture(scope="module")
def model():
    return kvlab.load(MODEL)


@pytest.fixture
def asked(monkeypatch):
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    return replace_decoding(monkeypatch, lambda _: [65], "length")


@pytest.mark.parametrize(
    ("folder", "predictor"),
    [("answers-260ca8f", "format-1/predictor"), ("answers", "format-2/dynts")],
)
def test_saved_answers_are_found_under_their_former_names(
    tmp_path, model, asked, folder, predictor
):
    out = shutil.copytree(FIXTURES / "format-2" / folder, tmp_path / "out")
    before = {*out.glob("*/*.jsonl")}
    runs = [
        {"policy": [None, kvlab.H2O(budget=8), kvlab.StreamingLLM(budget=8)]},
        {"policy": kvlab.DynTS(budget=24, predictor=FIXTURES / predictor)},
    ]
    if folder == "answers":
        runs += [{"policy": kvlab.H2O(budget=20, keep_prompt=True)}]
        runs += [{"policy": kvlab.H2O(budget=8), "cache_dtype": "int8"}]
    for options in runs:
        kvlab.reasoning(model, PROBLEMS, out=out, **options, **OPTIONS)
    assert (asked, {*out.glob("*/*.jsonl")}) == ([], before)
    kvlab.reasoning(model, PROBLEMS, out=out, policy=kvlab.H2O(budget=8), samples=2, **OPTIONS)
    assert (len(asked), {*out.glob("*/*.jsonl")}) == (3, before)
    kvlab.reasoning(model, PROBLEMS, out=out, policy=kvlab.H2O(budget=8, sinks=1), **OPTIONS)
    assert len(asked) == 6


def test_a_saved_dynts_run_gives_its_predictor_again(tmp_path, monkeypatch, model):
    out = shutil.copytree(FIXTURES / "format-2" / "dynts", tmp_path / "out")
    saved = load_file(out / "predictor.safetensors")
    monkeypatch.setattr(labels, "label", None)
    monkeypatch.setattr("kvlab.train.loop.train_step", None)
    result = kvlab.train_dynts(model, PROBLEMS, out, solutions=True, instruction="", epochs=1)
    assert (result.usable_traces, result.rank_correlation) == (3, pytest.approx(-0.3736263736))
    again = load_file(out / "predictor.safetensors")
    assert {k: x.tolist() for k, x in again.items()} == {k: x.tolist() for k, x in saved.items()}
