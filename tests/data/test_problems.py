"""Invented rows in each benchmark's form."""

import csv
import itertools
import json
import re
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

import kvlab
from kvlab.configs.training import DataConfig
from kvlab.data import sums
from kvlab.data.grading import is_correct
from kvlab.data.layouts import Layout
from kvlab.data.problems import Problem, read_problems
from kvlab.data.sources import find_source
from kvlab.eval.reasoning_results import wilson_interval
from kvlab.io import files


def read(path, rows, seed=0, **layout):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(
            json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return read_problems(path, "test", None, seed, "", Layout(**layout))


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


SHEDS = ["north", "south", "east", "west"]
CONTEXT, WHICH = "The ladder is in the east shed.", "Which shed holds the ladder?"
LISTED = f"{WHICH}\nA. north\nB. south\nC. east\nD. west"


def columns(form, suffixes="ABCD"):
    return {form.format(suffix): text for suffix, text in zip(suffixes, SHEDS, strict=True)}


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


def test_svamps_body_comes_before_its_question(tmp_path):
    row = {"Body": "Al has 3 figs.", "Question": "How many?", "Equation": "( 3.0 )", "Answer": 3.0}
    assert read(tmp_path / "a.json", [row]) == [Problem("Al has 3 figs.\n\nHow many?", "3")]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"a": 1, "b": 2}, "3"),
        ({"a": 3, "b": 2}, "yes"),
        ({"a": 3, "b": 2}, "x"),
        ({"a": 1, "b": 2, "c": 3, "d": 4}, "10"),
        ({"a": 1, "b": 2, "c": 7, "d": 4}, "7"),
        ({"op1": 3, "op2": 4}, "4"),
        ({"sol1": "add", "sol2": "count", "sol3": "guess"}, "2"),
        ({"answer_1": "2", "answer_2": "3", "answer_3": "5"}, "2"),
        ({"candidates": ["I think 7", "maybe 8"]}, "1"),
    ],
)
def test_fields_that_are_no_options_need_a_template(tmp_path, fields, answer):
    row = {"question": "?", "answer": answer} | fields
    with pytest.raises(kvlab.KvlabError, match=f"may need `{'`, `'.join(fields)}`"):
        read(tmp_path / "a.jsonl", [row])
    assert read(tmp_path / "a.jsonl", [row], prompt_template="{question}") == [Problem("?", answer)]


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


def test_no_other_field_replaces_a_blank_answer(tmp_path):
    row = {"question": "?", "options": ["x", "y"], "label": "hard", "Label": "A"}
    problems = read(tmp_path / "a.jsonl", [row | {"answer": "B"}, row | {"answer": ""}])
    assert [x.gold for x in problems] == ["B", None]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("twice", ["question", "answer", "context"])
def test_a_used_field_must_not_be_repeated(tmp_path, name, twice):
    with pytest.raises(kvlab.KvlabError, match=f"two fields are named '{twice}'"):
        read(tmp_path / name, [{"question": "?", "answer": 1, "context": "x", twice.upper(): "y"}])


@pytest.mark.parametrize(
    ("context", "text"),
    [({"title": "T", "text": "a"}, "title: T\n\ntext: a"), ([["T", ["a", "b"]]], "T\na\nb")],
)
def test_a_nested_context_is_flattened(tmp_path, context, text):
    row = {"context": context, "question": "?", "answer": 1}
    assert read(tmp_path / "a.jsonl", [row]) == [Problem(f"{text}\n\n?", "1")]


@pytest.mark.parametrize("title", ["Document,Math quiz", "Target,grade 5", "Prompt,v2", "Question"])
def test_a_title_is_no_header(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"{title}\nquestion,answer\nWhich?,3\n")
    assert read_problems(tmp_path / "a.csv", "test", None, 0, "") == [Problem("Which?", "3")]


@pytest.mark.parametrize(
    ("question", "field", "text"),
    [
        ("How many?", {"grid": [[1, 2], [3, 4]]}, "[[1, 2], [3, 4]]"),
        ("How far apart?", {"points": [[0, 3], [4, 0]]}, "[[0, 3], [4, 0]]"),
        ("Spell it backwards.", {"Word": "wren"}, "wren"),
        ("Add 12 to it.", {"x": 1}, "1"),
        ("Where is it?", {"note": "梯子在东边的棚子里。"}, "梯子在东边的棚子里。"),
        ("Which weekday was this date?", {"date": "2020-02-02"}, "2020-02-02"),
        ("Was it a leap year?", {"year": 1900}, "1900"),
        ("wren", {"task": "Spell it backwards"}, "Spell it backwards"),
        ("What is 1*1?", {"equation": "1*1=1"}, "1*1=1"),
        ("Find the equation of the line.", {"equation": "y=1"}, "y=1"),
        ("Al has figs.", {"question": "How many?"}, "How many?"),
        ("Al has two figs and finds one. How many has he?", {"expression": "2+1"}, "2+1"),
    ],
)
def test_a_field_that_may_be_needed_is_refused_with_templates_that_work(
    tmp_path, question, field, text
):
    path, rows = tmp_path / "a.jsonl", [{"problem": question, "answer": 1} | field]
    with pytest.raises(kvlab.KvlabError, match="line 1: the model may need") as refusal:
        read(path, rows)
    offered = re.findall(r"'(\{.*?)'", str(refusal.value))
    prompts = [read(path, rows, prompt_template=x)[0].prompt for x in offered]
    assert prompts == [f"{question}\n{text}", question]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"question": "Evaluate this.", "expression": "17*3-4"}, "Evaluate this.\n17*3-4"),
        (
            {"question": "What does the code print today?", "code": "f()"},
            "What does the code print today?\nf()",
        ),
        ({"question": "Sum?", "table": "a|b\n40|7"}, "a|b\n40|7\n\nSum?"),
        ({"question": "Sum?", "table": [{"n": 40}, {"n": 7}]}, '[{"n": 40}, {"n": 7}]\n\nSum?'),
        (
            {"question": "What is 40 + 7?", "a": 40, "b": 7, "expression": "40 + 7"},
            "What is 40 + 7?",
        ),
        ({"question": "?", "Unique ID": 3, "level": 1, "source": "exam", "solution": "Add."}, "?"),
    ],
)
def test_what_is_plainly_meant_is_shown(tmp_path, fields, prompt):
    assert read(tmp_path / "a.jsonl", [fields | {"answer": "47"}]) == [Problem(prompt, "47")]


@pytest.mark.parametrize(
    "names",
    [
        "unique_id,subject,level,solution,url,year,problem_idx,problem_type,Problem Number",
        "question_id,cot_content,category,sub_domain,__index_level_0__,#",
        "ind,activity_label,source_id,split,split_type,question_concept,metamap_phrases",
        "questionID,originalQuestionID,totalPossiblePoint,includesDiagram,examName,schoolGrade",
        "Record ID,High-level domain,Pre-Revision Question,Feedback_EV_1,Canary String",
        "cleaning_status,instance,original_question,canary,is_multiple_answer,r1_solution_1",
        "source,title",
    ],
)
def test_the_annotations_of_public_sets_need_no_flag(tmp_path, names):
    row = dict.fromkeys(names.split(","), "2024 AMC 12A Problem 5") | {"question": "?", "answer": 1}
    assert read(tmp_path / "a.csv", [row]) == [Problem("?", "1")]


def test_a_templates_line_break_may_precede_a_word(tmp_path):
    row, template = {"question": "?", "x": 2, "answer": 1}, r"{question}\nuse x \ne {x}"
    (problem,) = read(tmp_path / "a.jsonl", [row], prompt_template=template)
    assert problem.prompt == "?\nuse x \\ne 2"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_user_says_which_field_is_what(tmp_path, name):
    rows = [{"Frage": "Wo?", "Orte": SHEDS[:3], "Lösung": n, "answer": "unsure"} for n in (1, 2)]
    named = {"answer_field": "Lösung", "options_field": "Orte"}
    listed = "Wo?\nA. north\nB. south\nC. east"
    for base, golds in enumerate(["BC", "AB"]):
        found = read(tmp_path / name, rows, prompt_template="{Frage}", index_base=base, **named)
        assert found == [Problem(listed, x, 3) for x in golds]
    template = r"{frage}\n{orte}\nSay \boxed{} if x \neq {{y}}."
    first, _ = read(tmp_path / name, rows, prompt_template=template, index_base=1, **named)
    assert first == Problem(listed + "\n" + r"Say \boxed{} if x \neq {y}.", "A", 3)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"prompt_template": "{questoin}"}, "Did you mean 'question'"),
        ({"prompt_template": "{{question}}"}, "names no field"),
        ({"answer_field": "gold"}, "--answer-field must name"),
        ({"options_field": "question"}, "must be a list"),
        ({"index_base": 2}, "must be 0 or 1"),
    ],
)
def test_a_wrong_layout_is_refused(tmp_path, layout, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        read(tmp_path / "a.jsonl", [{"question": "?", "answer": 1}], **layout)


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


def test_a_blank_context_among_filled_ones_needs_a_template(tmp_path):
    rows = [{"context": x, "question": "?", "answer": 1} for x in ("x", None)]
    with pytest.raises(kvlab.KvlabError, match="line 3: the context is blank"):
        read(tmp_path / "a.csv", rows)
    problems = read(tmp_path / "a.csv", rows, prompt_template=r"{context}\n\n{question}")
    assert [x.prompt for x in problems] == ["x\n\n?", "?"]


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
    assert files.digest(list(itertools.islice(sums.traces(), 100))) == "690e7efc"  # as stored runs


def test_scattered_results_stand_at_the_steps_that_the_question_names():
    places = set()
    for text in itertools.islice(sums.traces(sums.SCATTERED), 200):
        question, trace = text.split("?")
        asked = enumerate(re.findall(r"(\D)(\d)(\d)", question))
        results = [(x, chr(ord("A") + 5 * n + (int(a) + int(b)) % 5)) for n, (x, a, b) in asked]
        assert re.findall(r"(.)=(.)", trace) == results
        assert trace[-5:-1] == "".join(result for _, result in results)
        places |= {step for step, _ in results}
    assert len(places) == 24


def test_each_generated_task_has_its_own_cached_tokens():
    sources = (find_source(name, DataConfig()) for name in sums.NAMES)
    assert len({x.variant for x in sources}) == 2
