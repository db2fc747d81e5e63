"""The comparison of DynTS with other policies, at a tiny size."""

import json

import numpy as np
import pytest

import kvlab
from benchmarks.quality import reasoning
from benchmarks.quality.true_labels import GivenRatings, Traces
from kvlab.io.files import read_log
from kvlab.train.tasks.dynts.labels import LabelledTrace
from tests.benchmarks.support import MARKS, assert_drawn, rows_of
from tests.support import random_tokens

pytestmark = MARKS


def test_reasoning(run, llama, tmp_path, monkeypatch):
    for name in ("TEMPLATE", "TRAINING_TEMPLATE"):
        monkeypatch.setattr(reasoning, name, "{question}")
    monkeypatch.setattr(reasoning, "answer_start", lambda *_: 18)  # random weights box nothing
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    monkeypatch.setattr(reasoning, "TUNING_PROBLEMS", 2)
    for split, first in {"train": 10, "test": 8}.items():
        rows = (
            {"question": f"{n} + {n}?", "answer": f"<<2*{n}={2 * n}>>Twice.\n#### {2 * n}"}
            for n in range(first, 15)
        )
        (tmp_path / f"gsm8k_{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--data . --out out --answering decay --diverging decay --budget 5 --traces 2"
    flags += " --longest-prompt 6 --lengths 1 64 --max-new-tokens 20 --problems 2 --batch-size 2"
    printed = run("quality.reasoning", f"{flags} --model {llama}")
    solutions = [x["solution"] for x in read_log(tmp_path / "out/solutions.jsonl")]
    # The first two problems are left for tuning.
    assert solutions == [f"Twice.\nThe answer is $\\boxed{{{n}}}$." for n in (24, 26, 28)]
    assert [x["question"] for x in read_log(tmp_path / "out/problems.jsonl")] == [
        "8 + 8?",
        "9 + 9?",
    ]
    assert "| Full cache | 0 | 2 | 25 |" in printed
    assert "| DynTS, tuned | 0 | 2 | 11 | +0 (-69 to +69) |" in printed
    assert "2.3 times what the budget holds of them, and 3.8 times without" in printed
    divergences = [x for name, x in rows_of(tmp_path / "out/results.json").items() if "KL" in name]
    by_part = [[x["thinking"], x["answer"]] for x in divergences]
    assert np.shape(by_part) == (2, 2, 2)
    assert np.min(by_part) > 0
    assert_drawn(tmp_path / "out/retention.png")


def test_given_ratings_that_rise_with_position_evict_as_streaming_does(llama):
    rows = zip(random_tokens(2, 28), (8, 6), strict=True)
    model = kvlab.load(llama)
    traces = Traces(model, [LabelledTrace(x, slice(first, first + 18)) for x, first in rows])
    terms = {"beyond_prompt": True, "keep_prompt": True}
    streaming = np.transpose(traces.divergences(kvlab.StreamingLLM(budget=8, **terms)))
    policy = GivenRatings(positions=28, budget=8, keep_share=0.9, **terms)
    by_row = np.transpose(traces.divergences(policy, np.float32([np.arange(28), -np.arange(28)])))
    assert by_row[0] == pytest.approx(streaming[0], rel=1e-3)
    assert by_row[1] != pytest.approx(streaming[1], rel=0.01)
    whole = traces.divergences(kvlab.StreamingLLM(budget=22, **terms))
    assert np.max(whole) < 1e-3 * streaming.min()
    # The second trace's marker is its 19th token, so this evicts only during its answer.
    late = traces.divergences(kvlab.StreamingLLM(budget=18, **terms))
    assert late.thinking[1] < 1e-3 * late.answer[1]
