"""The graders, on examples and against exact arithmetic."""

# ruff: noqa: RUF001

import random
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvlab.problems import Problem
from kvlab.problems.grading import is_correct
from kvlab.problems.layouts import BY_NAMES, ProblemRow

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
OPTIONS = ["12", "17", r"$\frac{1}{2}$", "B cells"]
STATEMENTS = [
    "The answer is @ because the field is uniform.",
    "The correct answer is option @.",
    r"The answer is \( @ \).",
    r"\boxed{@.\ 17}",
    r"So $x=\boxed{17}$. The answer is (@).",
    r"\boxed{\text{(@)}}",
    r"$\boxed{\textbf{(@) }17}$",
    r"\boxed{\mathrm{@}}",
    r"\boxed{\text{Option @}}",
    r"\boxed{17 \text{ (@)}}",
    r"\boxed{@}, since $x = \boxed{3}$",
    r"\boxed{@}. With friction the answer is C.",
    "So the answer is **@**.",
    "**Answer:** @",
    "**Final Answer**: [@]",
    "### Final Answer\n@",
    "ANSWER: $@$",
    "The answer is:\n\n@) a uniform field",
    "The answer is therefore @, as A is wrong.",
    "The answer is @, I think.",
    "The answer to this question is '@'.",
    "The best choice would be @.",
    "I would choose @.",
    "Option @ is correct.",
    "Option C is not correct. @ is the right answer.",
    "That gives 3, which corresponds to option @.",
    "Therefore, @.",
    "A good guess is hard. The answer is @.",
    "The answer is C. Wait, no. The answer is @.",
    "The answer is @. If the answer is C, the field would vanish.",
    "The answer is @. The answer is not C.",
    "The answer is @. A common wrong answer is C.",
    "<answer>@</answer>",
    '{"answer": "@"}',
    "答案是（@）。",
    "@",
    "(@)",
    "@. a uniform field\n\nIt does not vary.",
    "The field is uniform.\n\n**@**",
    "#### @",
    "C is wrong so the answer is @.",
    "The answer is not C but @.",
    "The answer is @ rather than C.",
    "Final answer — @",
    "It must be @.",
    r"\boxed{C}. Wait, that is wrong. The answer is @.",
    "The answer is&nbsp;<b>@</b>.",
    "The answer is @. Had x been 2, the answer would be C.",
    "@ is correct. The answer would be C without friction.",
    r"\boxed{@} Actually, if it were negative the answer would be C.",
    "If we round it, the answer would be @.",
    "The answer is C. Wait, no, the answer would be @.",
    "The answer is:\n\n@. 17\nB. is wrong\nC. is wrong",
]


def chosen(response, count=4, texts=OPTIONS):
    letters = "ABCDEFGHIJ"[:count]
    return "".join(x for x in letters if is_correct(Problem("", x, count, texts), response))


@pytest.mark.parametrize("statement", STATEMENTS)
def test_ways_to_state_a_choice(statement):
    for letter in "ABIJ":
        assert chosen(statement.replace("@", letter), 10, ()) == letter
    assert chosen(statement.replace("@", "A")) == "A"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"\boxed{17}", "B"),
        (r"\boxed{\dfrac{1}{2}}", "C"),
        ("The answer is 17.", "B"),
        ("The answer is B cells.", "D"),
        ("the answer is (b)", "B"),
        ("Answer: Ｂ", "B"),
        ("The answer is 17 (B).", "B"),
        (r"\boxed{2}", ""),
        (r"\boxed{A B}", ""),
        (r"\boxed{A. 12, B. 17}", ""),
        ("The answer is B. Actually, the answer is E.", ""),
        (r"\boxed{A, B}", ""),
        (r"\boxed{A \text{ or } B}", ""),
        (r"\boxed{A} or \boxed{B}", ""),
        (r"\boxed{AB}", ""),
        (r"\boxed{B = 3}", ""),
        (r"\boxed{a + b}", ""),
        ("The answer is A or B.", ""),
        ("The answer is (A) or (B), I cannot tell.", ""),
        ("The answer is B and C.", ""),
        ("The answer is a uniform field.", ""),
        ("Answer: A uniform field.", ""),
        ("The answer is D-glucose.", ""),
        ("The answer is Boron.", ""),
        ("The answer is not B.", ""),
        ("I don't think the answer is B.", ""),
        ("Neither A nor B is correct.", ""),
        ("Answer A is wrong.", ""),
        ("Answer:\nA. 12\nB. 17\nC. 1/2", ""),
        ("A. 12 is incorrect.\nNext,", ""),
        ("<think>The answer is B.", ""),
        ("", ""),
    ],
)
def test_quoted_hedged_and_absent_choices(response, expected):
    assert chosen(response) == expected


@seeded
@given(
    st.sampled_from([x for x in STATEMENTS if "answer is" in x or "boxed" in x]),
    st.sampled_from("ABCD"),
    st.lists(st.sampled_from(["A coil turns.", "I see.", "Option D fails.", "Let B = 2.", "\n"])),
    st.sampled_from(STATEMENTS),
)
def test_working_and_thinking_do_not_change_a_choice(statement, letter, working, thought):
    response = " ".join([thought.replace("@", "C"), "</think>", *working])
    assert chosen(f"{response} {statement.replace('@', letter)}") == letter


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"1.6\times10^{-19}", r"16 \cdot 10^{-20}", r"3.2\times10^{-19}"),
        (r"1.6\times10^{-19}", r"1.6 × 10⁻¹⁹ \text{ C}", "0"),
        ("0.0000005", "5e-7", "0.0000001"),
        (r"\frac{1}{2^{60}}", "2^{-60}", r"\frac{1}{2^{61}}"),
        (r"\frac{1}{2^{600}}", "4^{-300}", r"\frac{1}{2^{601}}"),
        (r"e^{-50}", r"\frac{1}{e^{50}}", r"e^{-51}"),
        ("1e-05", "10^{-5}", "0.0000101"),
        ("1.08e3", "1,080", "1.08"),
        ("6.02e+23", r"602\times10^{21}", "602000000000000000000001"),
        ("1e5000", "10^{5000}", "10^{5001}"),
        ("2^{100}", str(2**100), str(2**100 + 1)),
        ("1 1/2", "1.5", "11/2"),
        ("1 1/2", r"1\frac{1}{2}", r"\frac{1}{2}"),
        ("-2 3/4", "-2.75", "-1.25"),
        ("½", "0.5", "12"),
        ("1½", r"\frac{3}{2}", "5.5"),
        ("−3", "-3", "3"),
        ("42", "４２", "４３"),
        ("2√3", r"\sqrt{12}", "6"),
        ("1080", r"1{,}080", "1.080"),
        ("1", "1.000", "1.0000001"),
        ("0.1234567", r"\frac{1234567}{10^7}", "0.1234568"),
        (r"\frac{1}{3}", "0.333333", "0.33"),
        (r"\frac{1}{2}", "0.50", "0.5000001"),
        (r"\pi", "3.1415926", "3.1415929"),
        ("0.30000000000000004", r"\frac{3}{10}", "0.3000001"),
        ("0.3333333333333333", r"\frac{1}{3}", "0.3"),
        (r"5.3\%", "5.3", "53"),
        (r"50\%", "0.5", "5"),
        ("2e-1", "-1 + 2e", "2"),
        ("(1e-9, 2e-9)", "(0.000000001, 0.000000002)", "(2e-9, 1e-9)"),
        ("(1e-9, 2e-9, 1)", "(10^{-9}, 0.000000002, 1)", "(2e-9, 1e-9, 1)"),
        ("1e-9, 2e-9", "2e-9, 1e-9", "1e-9, 3e-9"),
        ("x = 1e-9", "10^{-9}", "x = 2e-9"),
        (r"10^{-30} x", r"\frac{x}{10^{30}}", r"10^{-31} x"),
        (r"x + y = 10^{-30}", r"y + x = 1e-30", r"x + y = 2e-30"),
        ("y = 2x", r"x = \frac{y}{2}", "y = 3x"),
        (r"x \in [-2,7]", "[-2, 7]", "(-2, 7]"),
        (r"\frac{\sqrt{3}}{2}", r"\sqrt{3}/2", r"\frac{\sqrt{3}}{3}"),
        ("1", "x = 1", "x^2 - y^2 = 1"),
        (r"\{x|-2\leq x < 1\}", "[-2, 1)", r"\{x|-3\leq x < 1\}"),
        (r"\{x|x=3k,k\in Z\}", r"\{x | x = 3k, k \in Z\}", "3"),
        (r"\frac{1}{6}", r"0.1\overline{6}", r"0.\overline{16}"),
        ("0", r"(\sqrt{2}+1)^2-3-2\sqrt{2}", "e^{-200}"),
        ("7", r"\text{7 eggs}", "3 4"),
        ("5 million", "5000000", "5 billion"),
        ("2500000", r"2.5\text{ million}", "2.5"),
        (r"15\mbox{ cm}^2", "15", r"15\text{ cm}^3"),
        ("5 km", r"5\,\mathrm{km}", "5 m"),
        ("1250", "1,250 °C", "1,250^{2}"),
        ("-12,345.75", "-12345.75", "12345.75"),
        ("12.5-", "-12.5", "12.5"),
        ("€5", "£5.00", "€50"),
        ("3:30", r"3:30\text{ pm}", "1:10"),
        ("1:10", r"\frac{1}{10}", "3:30"),
        ("5", "5.0", r"5\text{ million}"),
        ("mgh", "m g h", "-mgh"),
        ("Apollo 11", r"\text{apollo 11}", "Gemini 11"),
        ("52_8", "52_{8}", "52_9"),
        ("EJMT", r"\text{EJMT}", "JEMT"),
        (r"\text{east}", "East", "seat"),
        ("True", r"\text{Yes}", "No"),
        (r"\text{(C)}", r"C.\ 17", "B"),
    ],
)
def test_equal_and_unequal_answers(gold, right, wrong):
    verdicts = [
        is_correct(Problem("", gold), rf"So $\boxed{{{x}}}$.") for x in (gold, right, wrong)
    ]
    assert verdicts == [True, True, False]


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("1080", "First 540.\n#### 1,080", True),
        ("18", "#### Step 3\nShe makes 18 dollars.", True),
        ("18", r"It is not 18 but \boxed{19}", False),
        (r"\frac{1}{2}", r"\boxed{\frac{1}{3}}, no: \boxed{0.5}", True),
        ("18", r"<think>\boxed{18}</think>I cannot say.", False),
        ("18", r"<think>\boxed{18}", False),
        ("18", r"\boxed{7}</think>\boxed{18}", True),
        ("18", "", False),
        ("18", r"\boxed{18}, in \boxed{} as asked", True),
        ("St. Louis", "The answer is St. Louis. It lies west.", True),
        ("18", r"\boxed{}", False),
        ("18", r"\boxed{\frac{18}{0}}", False),
        ("1.5", "She needs 1 1/2 cups.", True),
        ("0.5", "She needs 1½ cups.", False),
        ("3.2", "The answer is 3.2 x 10^-19 C.", False),
        ("2", "The answer is 2⁶⁰.", False),
        ("1024", "The answer is 2¹⁰.", True),
        ("A", "The answer is A because it is even.", True),
        ("even", "The answer is even, so to speak", False),
    ],
)
def test_where_the_answer_is_found(gold, response, expected):
    assert is_correct(Problem("", gold), response) is expected


def test_thinking_that_the_template_opened_must_end():
    assert not is_correct(Problem("", "18"), r"\boxed{18}", already_thinking=True)


def spellings(digits, exponent):
    value = Decimal(digits).scaleb(exponent)
    mantissa, power = f"{value:e}".split("e")
    raised = str(int(power)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return [
        f"{value:f}",
        f"{value:e}",
        f"{value:E}",
        rf"{mantissa} \times 10^{{{int(power)}}}",
        f"{mantissa.replace('-', '−')}×10{raised}",
        r"\frac{{{}}}{{{}}}".format(*value.as_integer_ratio()),
    ]


@seeded
@given(
    st.integers(-(10**9), 10**9),
    st.integers(-40, 40),
    st.sampled_from([(1, 0), (-1, 0), (0, 1), (0, -1)]),
    st.permutations(range(6)),
    st.sampled_from([r"\boxed{@}", "The answer is $@$.", "#### @"]),
)
def test_a_number_equals_its_spellings_and_no_neighbour(digits, exponent, change, order, form):
    assume(digits)
    same, other = spellings(digits, exponent), spellings(digits + change[0], exponent + change[1])
    problem = Problem("", same[order[0]])
    assert is_correct(problem, form.replace("@", same[order[1]]))
    assert not is_correct(problem, form.replace("@", other[order[1]]))


@seeded
@given(
    st.integers(1, 999),
    st.sampled_from([("½", 1, 2), ("⅔", 2, 3), ("¾", 3, 4), ("⅞", 7, 8)]),
    st.sampled_from(["{0}{1}", "{0} {1}", "{0} {2}/{3}", r"{0}\frac{{{2}}}{{{3}}}"]),
    st.sampled_from([1, -1]),
)
def test_a_mixed_number_is_a_sum(whole, fraction, form, sign):
    mixed, part = "-" * (sign < 0) + form.format(whole, *fraction), Fraction(*fraction[1:])
    for value in (sign * (whole + part), sign * whole * part, sign * (whole - part)):
        expected = value == sign * (whole + part)
        assert is_correct(Problem("", mixed), rf"\boxed{{{value}}}") is expected
        assert is_correct(Problem("", str(value)), rf"\boxed{{{mixed}}}") is expected


def test_a_scale_word_is_a_unit_only_if_the_question_has_it():
    assert is_correct(Problem("How many millions?", "5"), r"\boxed{5 \text{ million}}")
    assert not is_correct(Problem("How many?", "5"), "The answer is 5 million.")


def problem_of(fields):
    row = ProblemRow({"question": "?", **fields}, random.Random(0), BY_NAMES)
    return row.problem(row.gold, "")


# Each wraps one gold in a layout that must not change how a stated answer is graded.
LAYOUTS = [
    lambda gold: {"answer": gold},
    lambda gold: {"answer": gold, "context": "Text."},
    lambda gold: {"final_answer": [gold]},
    lambda gold: {"answers": [gold, "something else"], "context": "Text."},
    lambda gold: {"answer": [gold], "answer_prefix": "It is"},
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("$x+1$", r"\boxed{1+x}", r"\boxed{x-1}"),
        ("x - 1", r"\boxed{x-1}", r"\boxed{x+1}"),
        (r"$\frac{1}{2}$", r"\boxed{0.5}", r"\boxed{-\dfrac{1}{2}}"),
        (r"$\sqrt{2}$", r"\boxed{2^{1/2}}", r"\boxed{3\sqrt{2}}"),
        ("$2 n-2$", r"\boxed{2n-2}", r"\boxed{2 n+2}"),
        ("mg", r"\boxed{mg}", r"\boxed{-mg}"),
        ("Bob", "Bob beats Ann. The answer is Bob.", "Ann beats Bob. The answer is Ann."),
        ("Bob", r"\boxed{\text{Bob}}", r"\boxed{\text{not Bob}}"),
        ("Bob", "Answer: Bob. Ann lost.", "The answer is not Bob."),
        ("3", "Step 7: add. So the answer is 3.", "Step 3: add. So the answer is 7."),
    ],
)
def test_a_gold_is_graded_alike_in_every_layout(layout, gold, right, wrong):
    problem = problem_of(layout(gold))
    assert [is_correct(problem, x) for x in (right, wrong)] == [True, False]


@seeded
@given(st.sampled_from(LAYOUTS), st.integers(2, 9), st.integers(1, 9), st.integers(0, 3))
def test_a_formula_rejects_its_near_misses_in_every_layout(layout, a, b, miss):
    problem = problem_of(layout(f"{a}n - {b}"))
    near = [f"{a}n + {b}", f"-{a}n - {b}", f"{a}n - {b} + m", f"{a}n - {b}^n - 1"][miss]
    assert is_correct(problem, rf"\boxed{{-{b} + {a} n}}")
    assert not is_correct(problem, rf"\boxed{{{near}}}")


@seeded
@given(
    st.lists(st.integers(1, 99).map(str), min_size=3, max_size=5, unique=True)
    | st.permutations(["Ann", "Bob", "New York", "fig"]),
    st.sampled_from(["context", "answer_prefix", "id"]),
    st.sampled_from([r"\boxed{@}", "The answer is $@$."]),
)
def test_a_list_needs_all_its_items_and_no_other(items, field, form):
    *gold, other = items
    problem = problem_of({"outputs": gold, field: "Text."})
    assert is_correct(problem, form.replace("@", ", ".join(gold[::-1])))
    for near in (gold[1:], [other, *gold[1:]], [f"-{gold[0]}", *gold[1:]], items):
        assert not is_correct(problem, form.replace("@", ", ".join(near)))


@seeded
@given(st.text(r"\{}()$#ABC137fig .,/^e-×½²√" + "\n", max_size=20), st.integers(0, 2))
def test_any_text_is_graded_and_a_later_box_overrides_it(text, index):
    problem, right, wrong = [
        (Problem("", "731"), "731", "137"),
        (Problem("", "C", 4), "C", "B"),
        (Problem("", "fig", references=["fig"], is_retrieval=True), "fig", "gif"),
    ][index]
    assert is_correct(problem, text) in (True, False)
    assert is_correct(problem, f"{text}\nSo \\boxed{{{right}}}")
    assert not is_correct(problem, f"{text} {right}\nSo \\boxed{{{wrong}}}")
