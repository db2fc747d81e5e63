"""Gold answers in every kind of file, and the rows that are refused."""

from decimal import Decimal

import pytest

import kvlab
from kvlab.problems import Problem
from kvlab.problems.grading import is_correct
from kvlab.problems.reading import read_problems
from tests.problems.support import CONTEXT, WHICH, columns, read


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


def test_no_other_field_replaces_a_blank_answer(tmp_path):
    row = {"question": "?", "options": ["x", "y"], "label": "hard", "Label": "A"}
    problems = read(tmp_path / "a.jsonl", [row | {"answer": "B"}, row | {"answer": ""}])
    assert [x.gold for x in problems] == ["B", None]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("twice", ["question", "answer", "context"])
def test_a_used_field_must_not_be_repeated(tmp_path, name, twice):
    with pytest.raises(kvlab.KvlabError, match=f"two fields are named '{twice}'"):
        read(tmp_path / name, [{"question": "?", "answer": 1, "context": "x", twice.upper(): "y"}])


@pytest.mark.parametrize("title", ["Document,Math quiz", "Target,grade 5", "Prompt,v2", "Question"])
def test_a_title_is_no_header(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"{title}\nquestion,answer\nWhich?,3\n")
    assert read_problems(tmp_path / "a.csv", "test", None, 0, "") == [Problem("Which?", "3")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_ruler_needs_every_reference_but_in_its_qa_tasks(tmp_path, name):
    row = {"context": "Text.", "question": "Codes?", "answer_prefix": "They are"}
    row |= {"answer": ["0123", "456"]}
    read(tmp_path / name, [row | {"task": "niah_multivalue"}, row | {"task": "qa_1"}])
    every, either = read_problems(tmp_path / name, "test", None, 0, None)
    assert every.prompt == "Text.\n\nCodes?\nThey are"
    responses = [": 456 and 0123.", r"\boxed{0123, 456}", " 456.", " 01234 and 456.7"]
    assert [is_correct(every, x) for x in responses] == [True, True, False, False]
    assert [is_correct(either, x) for x in responses] == [True, False, True, False]


def test_longbench_needs_any_of_its_answers(tmp_path):
    row = {"input": WHICH, "context": CONTEXT, "answers": ["the east shed", "Eastern one"]}
    (problem,) = read(tmp_path / "a.jsonl", [row])
    assert problem.prompt == f"{CONTEXT}\n\n{WHICH}"
    assert is_correct(problem, r"\boxed{\text{East shed}}")
    assert is_correct(problem, "It is in the eastern one.")
    assert not is_correct(problem, "It is in the northeast shed.")
    assert not is_correct(problem, r"\boxed{\text{east shed or west shed}}")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?", "answer": "(1,250.50)"}, "line 2: .* accounting format"),
        ({"question": "?", "answer": "5-"}, "line 2: .* accounting format"),
        ({"question": "?", "answer": "(5)"}, "line 2: .* accounting format"),
        ({"question": "?", "answer": "So 5.", "final_answer": 5}, "differ. Name the answer"),
        ({"question": "A. x B. y", "choices": ["x", "y"], "answer": "E"}, "'E' is not the letter"),
        ({"question": " ", "answer": 1}, "line 2: `question` is empty. Fill it in"),
        ({"task": "What?", "answer": 1}, "line 2: no `problem` or `question` text"),
        ({"question": "?", "choices": "a or b", "answer": "A"}, "`choices` must be a list"),
        ({"question": "?", "options": "[" * 5000, "answer": "A"}, "`options` must be a list"),
        ({"question": "?", **columns("{}"), "B": "", "answer": "A"}, "option `b` is empty"),
        ({"question": "?", "choices": [*range(27)], "answer": "A"}, "27 options are too many"),
    ],
)
def test_a_bad_row_gets_its_own_remedy(tmp_path, row, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        read(tmp_path / "a.csv", [row])


@pytest.mark.parametrize("number", ["0.00001", "1e-19", "6.02e23", "1.08E3"])
def test_a_json_number_is_a_gold(tmp_path, number):
    (tmp_path / "a.jsonl").write_text(f'{{"question": "?", "answer": {number}}}')
    (problem,) = read_problems(tmp_path / "a.jsonl", "test", None, 0, "")
    assert is_correct(problem, rf"\boxed{{{Decimal(number):f}}}")
    assert not is_correct(problem, rf"\boxed{{{2 * Decimal(number):f}}}")


def test_the_text_whose_digest_names_stored_answers(tmp_path):
    rows = [{"question": "?", "options": ["x", "y"], "answer": "B"}]
    rows += [{"question": "?", "answer": x} for x in (0.00001, [1, 2], "1 1/2")]
    assert repr(read(tmp_path / "a.jsonl", rows)) == (
        r"[Problem(prompt='?\nA. x\nB. y', gold='B', options=2), "
        "Problem(prompt='?', gold='1e-05', options=0), "
        "Problem(prompt='?', gold='1, 2', options=0), "
        "Problem(prompt='?', gold='1 1/2', options=0)]"
    )
