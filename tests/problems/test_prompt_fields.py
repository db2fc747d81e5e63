"""Which of a row's fields the model is shown."""

import re

import pytest

import kvlab
from kvlab.problems import Problem
from tests.problems.support import SHEDS, read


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


@pytest.mark.parametrize(
    ("context", "text"),
    [({"title": "T", "text": "a"}, "title: T\n\ntext: a"), ([["T", ["a", "b"]]], "T\na\nb")],
)
def test_a_nested_context_is_flattened(tmp_path, context, text):
    row = {"context": context, "question": "?", "answer": 1}
    assert read(tmp_path / "a.jsonl", [row]) == [Problem(f"{text}\n\n?", "1")]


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


def test_a_blank_context_among_filled_ones_needs_a_template(tmp_path):
    rows = [{"context": x, "question": "?", "answer": 1} for x in ("x", None)]
    with pytest.raises(kvlab.KvlabError, match="line 3: the context is blank"):
        read(tmp_path / "a.csv", rows)
    problems = read(tmp_path / "a.csv", rows, prompt_template=r"{context}\n\n{question}")
    assert [x.prompt for x in problems] == ["x\n\n?", "?"]
