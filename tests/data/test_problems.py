"""Invented rows in each benchmark's form."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

import kvlab
from kvlab.data import sums
from kvlab.data.grading import is_correct
from kvlab.data.problems import Problem, read_problems
from kvlab.eval.reasoning_results import wilson_interval


def read(path, rows, seed=0):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(
            json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return read_problems(path, "test", None, seed, "")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_gold_answers_in_every_kind_of_file(tmp_path, name):
    stored = ["So 540 * 2.\n#### 1,080", "025", "70.0", "", r"$\frac{1}{2}$", "1, 2"]
    problems = read(
        tmp_path / name, [{"Problem": 'Say; "what",\nthen?', "Answer": x} for x in stored]
    )
    assert [x.gold for x in problems] == ["1080", "25", "70", None, r"$\frac{1}{2}$", "1, 2"]
    assert problems[0].prompt == 'Say; "what",\nthen?'


def test_blank_rows_and_spaced_thousands_in_a_spreadsheet(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n  \nWhat?,1\u00a0080\n,\n", "utf-8")
    assert read_problems(tmp_path / "a.csv", "test", None, 0, "") == [Problem("What?", "1080")]


def test_gpqas_options_are_shuffled_by_the_seed(tmp_path):
    row = {"Question": "Which?", "Correct Answer": "this"} | {
        f"Incorrect Answer {n}": f"no {n}" for n in "123"
    }
    problems = read(tmp_path / "a.csv", [row] * 30)
    assert all(f"{x.gold}. this" in x.prompt for x in problems)
    assert {x.gold for x in problems} == set("ABCD")
    assert (
        read(tmp_path / "a.csv", [row] * 30) == problems != read(tmp_path / "a.csv", [row] * 30, 1)
    )


def test_mmlu_pro_lists_the_options_that_it_has(tmp_path):
    row = {"question": "Which?", "options": ["x", "y", "z", "N/A"], "answer": "C"}
    assert read(tmp_path / "a.parquet", [row]) == [Problem("Which?\nA. x\nB. y\nC. z", "C", 3)]
    with pytest.raises(kvlab.KvlabError, match="line 1: the answer 'D' is not the letter"):
        read(tmp_path / "a.jsonl", [row | {"answer": "D"}])


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("1080", "First 540.\n#### 1,080", True),
        ("18", "#### Step 3\nShe makes 18 dollars.", True),
        ("18", r"It is not 18 but \boxed{19}", False),
        (r"\frac{1}{2}", r"\boxed{\frac{1}{3}}, no: \boxed{0.5}", True),
        (r"\frac{\sqrt{3}}{2}", r"\boxed{\frac{\sqrt{3}}{3}}", False),
        ("18", r"<think>\boxed{18}</think>I cannot say.", False),
        ("18", r"<think>\boxed{18}", False),
        ("18", r"\boxed{7}</think>\boxed{18}", True),
        ("18", "", False),
        ("1", r"\boxed{x^2 - y^2 = 1}", False),
        ("1", r"\boxed{x = 1}", True),
        ("B", r"\boxed{\text{(B)}}", True),
        ("B", "So the answer is **B**.", True),
        ("A", "A good guess is hard. The answer is C.", False),
        ("A", r"\boxed{A, B}", False),
    ],
)
def test_grading(gold, response, expected):
    assert is_correct(Problem("", gold, 4 * gold.isalpha()), response) is expected


def test_thinking_that_the_template_opened_must_end():
    assert not is_correct(Problem("", "18"), r"\boxed{18}", already_thinking=True)


def test_the_interval_by_hand():
    assert wilson_interval([True] * 81 + [False] * 182, 263) == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )


def test_the_generated_task():
    test, train = (dict(sums.problems(split)) for split in ("test", "train"))
    assert not test.keys() & train.keys()
    assert next(iter(test.items())) == ("40403422?", "EJMT")
    question, trace = next(sums.traces()).split("?")
    assert "".join(re.findall(r"=(.)", trace)) == trace[-5:-1] == train[f"{question}?"]
