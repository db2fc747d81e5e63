"""Multiple-choice rows in each benchmark's form, and the option that an answer names."""

import pytest

import kvlab
from kvlab.problems import Problem
from kvlab.problems.grading import is_correct
from kvlab.problems.reading import read_problems
from tests.problems.support import CONTEXT, LISTED, SHEDS, WHICH, columns, read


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


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "fields",
    [
        columns("choice_{}") | {"answer": "C"},
        columns("{}") | {"Answer": "c"},
        columns("Option {}") | {"Correct Answer": "(C)"},
        columns("option{}", "1234") | {"answer": "3"},
        columns("ending{}", "0123") | {"label": 2},
        columns("{}") | {"E": "", "answer": "east"},
        {"options": SHEDS, "answer_index": 2.0},
        {"choices": SHEDS, "answer": "C. east"},
        {"options": SHEDS, "answer_index": 2},
        {"options": SHEDS, "label": "C"},
        {"options": ["A)north", "B)south", "C)east", "D)west"], "correct": "C"},
    ],
)
def test_layouts_of_options(tmp_path, name, fields):
    problems = read(tmp_path / name, [{"context": CONTEXT, "question": WHICH} | fields])
    assert problems == [Problem(f"{CONTEXT}\n\n{LISTED}", "C", 4)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": WHICH, "choices": {"text": SHEDS, "label": [*"ABCD"]}, "answerKey": "C"},
        {"question": WHICH, "choices": {"text": SHEDS, "label": [*"1234"]}, "answerKey": "3"},
        {"question": WHICH, "options": columns("{}"), "answer": "east", "answer_idx": "C"},
        {"question": WHICH, "choices": "['north' 'south'\n 'east' 'west']", "answer": "C"},
        {"query": WHICH, "choices": SHEDS, "gold": ["east"]},
        {
            "question": {
                "stem": WHICH,
                "choices": [{"text": y, "label": x} for x, y in columns("{}").items()],
            },
            "answerKey": "C",
        },
    ],
)
def test_nested_layouts_of_options(tmp_path, row):
    assert read(tmp_path / "a.jsonl", [row]) == [Problem(LISTED, "C", 4)]


def test_hellaswag_and_its_withheld_labels(tmp_path):
    row = {"ctx": "He climbs and", "endings": ["waves.", "melts."]}
    first, second = read(tmp_path / "a.jsonl", [row | {"label": "1"}, row | {"label": ""}])
    prompt = "He climbs and\nWhich ending is the most plausible?\nA. waves.\nB. melts."
    assert (first, second.gold) == (Problem(prompt, "B", 2), None)


def test_mmlus_index_is_no_answer(tmp_path):
    row = {"question": "Which is prime?", "choices": ["4", "6", "7", "9"], "answer": 2}
    problem, _ = read(tmp_path / "a.jsonl", [row, row | {"answer": 0}])
    assert [x for x in "ABCD234679" if is_correct(problem, rf"\boxed{{{x}}}")] == ["C", "7"]


@pytest.mark.parametrize(
    ("field", "texts", "answers", "expected"),
    [
        ("options", SHEDS, [2, 0, 3], "CAD"),
        ("options", SHEDS, [2, 1, 4], "BAD"),
        ("choices", SHEDS, [2, 1, 4], "BAD"),
        ("choices", SHEDS, ["B", "west"], "BD"),
        ("choices", ["1", "2", "3", "4"], [2, 0], "CA"),
        ("choices", ["3.0", "4.0"], ["4"], "B"),
        (
            "choices",
            SHEDS[:3],
            [1, 2],
            "line 1: .* from 1, and no row shows which. Give --index-base",
        ),
        ("choices", ["wren", "lark"], ["wern"], "line 1: .*wern.* not the letter, index or text"),
        ("choices", ["4", "3", "2", "9"], ["2", "9"], "CD"),
        ("choices", ["O", "A", "B", "AB"], ["B", "AB"], "CD"),
        ("options", SHEDS, [2, 3], "line 1: .* may be an index from 0 or an index from 1"),
        ("choices", SHEDS, [0, 4], "line 2: .* index from 1, but each answer before it"),
        ("choices", SHEDS, [2, 4], "line 2: .* past the last option"),
        ("choices", SHEDS, [0, 7], "line 2: .* not the letter, index or text"),
        ("choices", SHEDS, [["A", "C"]], "line 1: .* not the letter, index or text"),
        ("choices", [1, 2, 3, 4], [2], "line 1: .* may be an option's text or an index"),
        ("choices", ["1", "2", "3", "4"], ["2"], "line 1: .* may be an option's text or an index"),
    ],
)
def test_the_whole_file_decides_how_answers_name_options(tmp_path, field, texts, answers, expected):
    path, rows = (
        tmp_path / "a.jsonl",
        [{"question": "?", field: texts, "answer": x} for x in answers],
    )
    if expected.isupper():
        assert "".join(x.gold for x in read(path, rows)) == expected
        assert read_problems(path, "test", 1, 0, "")[0].gold == expected[0]
    else:
        with pytest.raises(kvlab.KvlabError, match=expected):
            read(path, rows)


def test_each_layout_in_a_file_has_its_own_reading(tmp_path):
    rows = [columns("choice_{}") | {"answer": "B"}, {"choices": SHEDS, "answer": 0}]
    problems = read(tmp_path / "a.jsonl", [{"question": "?"} | row for row in rows])
    assert [x.gold for x in problems] == ["B", "A"]


@pytest.mark.parametrize("choices", ["(A) x (B) y", ["x", "y"]])
def test_options_that_the_question_lists_are_not_listed_again(tmp_path, caplog, choices):
    row = {"question": "Pick (A) x (B) y", "choices": choices, "answer": "B"}
    assert read(tmp_path / "a.jsonl", [row]) == [Problem("Pick (A) x (B) y", "B")]
    assert not caplog.text


def test_labelled_options_beside_an_answer_keep_their_labels(tmp_path):
    row = {"question": "?", "options": ["(A) 21", "(B) 22"], "answer": "B"}
    (problem,) = read(tmp_path / "a.jsonl", [row])
    assert problem == Problem("?\nA. (A) 21\nB. (B) 22", "B", 2)
    assert is_correct(problem, r"\boxed{22}")
