"""Finds a problem's context, question, options and answer among the fields of a benchmark's row."""

import random
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from kvlab.errors import KvlabError, advice
from kvlab.io.records import field_name, is_repeated
from kvlab.io.text_files import is_unicode
from kvlab.problems.options import (
    Key,
    as_list,
    as_text,
    looks_like_label,
    option_fields,
    read_key,
    read_options,
    without_labels,
)
from kvlab.problems.prompt_fields import (
    field_text,
    fill_template,
    material_fields,
    missing_fields,
    template_fields,
)

# Of the names for a question or an answer, the first that a row has is used.
_QUESTIONS = ("problem", "question")
_OTHER_QUESTIONS = ("question_stem", "input", "query", "prompt", "ctx", "goal", "sentence")
_CONTEXTS = ("context", "passage", "article", "story", "paragraph", "document", "body")
_ANSWERS = ("answer", "answers", "outputs", "correct_answer", "final_answer", "target", "gold")
_KEYS = ("answerkey", "answer_key", "answer_index", "answer_idx", "correct", "cop", "label")
_HEADER_FIELDS = (*_QUESTIONS, *_OTHER_QUESTIONS, "answer", "correct_answer", "options")

# Beside `answer`, these fields more often hold operands or sampled solutions than options.
_SELDOM_OPTIONS = re.compile(r"candidates|(op|sol|answer)_?\w")


@dataclass(frozen=True)
class Layout:
    """What the user says of a problems file. What is None follows from the fields' names."""

    prompt_template: str | None = None  # such as "{question}\n{expression}"
    answer_field: str | None = None
    options_field: str | None = None
    index_base: int | None = None  # the index of the first option
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.index_base not in (None, 0, 1):
            raise KvlabError(f"--index-base must be 0 or 1, not {self.index_base!r:.60}.")
        if self.prompt_template is not None and not template_fields(self.prompt_template):
            raise KvlabError(
                "--prompt-template names no field. Put each in single braces, as in "
                "'{question}\\n{expression}'."
            )

    def header_fields(self) -> list[str]:
        """Returns the names by which to find a table's header."""
        named = [field_name(x) for x in (self.answer_field, self.options_field) if x]
        return [*_HEADER_FIELDS, *template_fields(self.prompt_template or ""), *named]


BY_NAMES = Layout()


@dataclass(frozen=True)
class Row:
    """One parsed row of a problems file."""

    text: str  # the context, the question and the options
    gold: str | None = None
    options: Sequence[str] = ()
    key: Key | None = None  # replaces `gold` until the whole file has been seen
    misfit: tuple[str, str] | None = None  # a field of options that was not used, and the reason
    references: Sequence[str] = ()
    any_reference: bool = False
    answer_prefix: str = ""
    has_context: bool = False
    has_blank_context: bool = False
    solution: str = ""  # the worked solution, if the row holds one


def read_row(fields: Mapping[str, Any], shuffler: random.Random, layout: Layout = BY_NAMES) -> Row:
    """Parses one row. `shuffler` orders the options of layouts that list the right one first."""
    if isinstance(nested := fields.get("question"), dict) and "stem" in nested:  # ARC's own files
        fields = {**fields, "question": nested["stem"], "choices": nested.get("choices")}
    stated, (fields, name) = fields, _with_answer_field(fields, layout.answer_field)
    if layout.options_field is None:
        names = option_fields(fields)
    else:
        names = [_named_field(fields, layout.options_field, "--options-field")]
    if template := layout.prompt_template:
        shown = template_fields(template)
        text = fill_template(template, {**stated, **_lettered(fields, names, shown)})
    else:
        text, shown = _question_in_context(fields)
    contexts = [_flattened(fields[x]) for x in _CONTEXTS if x in fields and x in shown]
    row = Row(text, answer_prefix=as_text(fields.get("answer_prefix")), has_context=any(contexts))
    used = [*shown, name, "answer_prefix"]
    if wrong := _wrong_answer_fields(fields):
        choices = [as_text(fields[x]) for x in ("correct_answer", *wrong)]
        order = shuffler.sample(range(len(choices)), len(choices))
        options, gold = [choices[n] for n in order], ascii_uppercase[order.index(0)]
        row = replace(row, text=text + _listed(options), gold=gold, options=options)
        used += ["correct_answer", *wrong]
    elif names:
        row = _with_options(row, fields, name, names, layout, names[0] in shown)
        used += [] if row.misfit else names
    if not row.options and (name in _ANSWERS or re.fullmatch("[A-Z]", as_text(fields[name]))):
        row = _with_free_answer(row, fields, name)
    if twice := [x for x in used if is_repeated(stated, x)]:
        raise KvlabError(f"two fields are named {twice[0]!r}. Rename one.")
    if not is_unicode(row.text + row.answer_prefix):
        raise KvlabError("the problem is not valid Unicode. Save the file as UTF-8.")
    if not template:
        _refuse_unused(row, fields, [x for x in fields if x not in used], shown, name)
    is_blank = bool(contexts) and not (template or row.has_context)
    return replace(row, has_blank_context=is_blank, solution=_solution(stated, name))


def _with_answer_field(
    fields: Mapping[str, Any], given: str | None
) -> tuple[Mapping[str, Any], str]:
    """Returns the fields and the answer's name among them. One that is `given` has no rivals."""
    if given is None:
        filled = (x for x in (*_ANSWERS, *_KEYS) if as_text(fields.get(x)))
        return fields, "answer" if "answer" in fields else next(filled, "answer")
    given = _named_field(fields, given, "--answer-field")
    name = given if given in _ANSWERS else "answer"
    others = {x: y for x, y in fields.items() if x not in (given, *_ANSWERS)}
    return others | {name: fields[given]}, name


def _named_field(fields: Mapping[str, Any], given: str, flag: str) -> str:
    if (name := field_name(given)) not in fields or is_repeated(fields, name):
        raise KvlabError(f"{flag} must name exactly one of the fields {list(fields)!s:.400}.")
    return name


def _question_in_context(fields: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Returns the text of a row without a template, and the fields that it is made of."""
    name = _question_field(fields)
    question, contexts = fields[name].strip(), [x for x in _CONTEXTS if x in fields]
    tables, operands = material_fields(question, fields)
    operands = [x for x in operands if x not in _solution_fields(fields)]
    before = [_flattened(fields[x]) for x in contexts] + [field_text(fields[x]) for x in tables]
    whole = "\n".join([question, *(field_text(fields[x]) for x in operands)])
    text = "\n\n".join([*(x for x in before if x not in question), whole])
    return text, [*contexts, *tables, name, *operands]


def _solution_fields(fields: Mapping[str, Any]) -> list[str]:
    """Returns the fields in which SVAMP, ASDiv and MedMCQA keep a solution, by their layouts."""
    return ["equation", "formula"] if "body" in fields else ["exp"] if "cop" in fields else []


def _lettered(fields: Mapping[str, Any], names: list[str], shown: list[str]) -> dict[str, str]:
    """Returns the text of a list of options that a template places, by the list's name."""
    if (
        len(names) != 1
        or names[0] not in shown
        or not isinstance(as_list(fields[names[0]]), list | dict)
    ):
        return {}
    return {names[0]: _listed(without_labels(read_options(fields, names).texts))}


def _refuse_unused(
    row: Row, fields: Mapping[str, Any], unused: list[str], shown: list[str], name: str
) -> None:
    """Refuses a row with another answer than the one in `name`, or text that the prompt lacks."""
    same = ("", row.gold, as_text(fields.get(name)))
    for other in [x for x in _ANSWERS if x in unused] if row.gold and not row.options else ():
        if _normalised_number(as_text(fields[other])) not in same:
            remedy = advice(
                "name the answer with --answer-field",
                f"give a --prompt-template if the model needs `{other}`",
                "remove one",
            )
            raise KvlabError(f"`{name}` and `{other}` differ. {remedy}")
    names = [x for x in unused if x not in (*_ANSWERS, *_KEYS, *_solution_fields(fields))]
    if missing := missing_fields(fields, names, row.text):
        without = "\\n\\n".join(f"{{{x}}}" for x in shown)
        whole = without + "".join(f"\\n{{{x}}}" for x in missing[:5])
        remedies = [
            f"say what it is shown: --prompt-template {shlex.quote(whole)}, or "
            f"{shlex.quote(without)} to do without"
        ]
        if not row.options and any(isinstance(as_list(fields[x]), list) for x in missing):
            remedies.append("name a list of options with --options-field")
        remedy = advice(*remedies, "move what it needs into the question, and remove the rest")
        raise KvlabError(f"the model may need `{'`, `'.join(missing):.400}`. {remedy}")


def _solution(fields: Mapping[str, Any], answer_name: str) -> str:
    """Returns the field `solution`, or else an answer with working before its ####, as in GSM8K."""
    solution, answer = fields.get("solution"), as_text(fields.get(answer_name))
    if isinstance(solution, str) and solution.strip():
        return solution.strip()
    return answer if answer.rpartition("####")[0] else ""


def _question_field(fields: Mapping[str, Any]) -> str:
    """Returns the name of the field that holds the question, after checking its value."""
    names = [x for x in _QUESTIONS if x in fields] or [x for x in _OTHER_QUESTIONS if x in fields]
    if not names:
        raise KvlabError(
            f"no `problem` or `question` text among {list(fields)}. Rename one, or name it with "
            "--prompt-template '{NAME}'."
        )
    name = next((x for x in names if as_text(fields[x])), names[0])
    if not as_text(question := fields[name]):
        raise KvlabError(f"`{name}` is empty. Fill it in, or delete the row.")
    if not isinstance(question, str):
        raise KvlabError(f"`{name}` must be text, but is {question!r:.60}. Write it as a string.")
    if re.fullmatch(r"(?i)(grand )?(total|sum):?", question.strip()):
        raise KvlabError("this is a spreadsheet's total, and no problem. Delete the row.")
    return name


def _flattened(context: Any, separator: str = "\n\n") -> str:
    """Returns a context as text. The items of its nested lists and objects get a line each."""
    if isinstance(context, dict):
        texts = {key: _flattened(value, "\n") for key, value in context.items()}
        return separator.join(f"{key}: {text}" for key, text in texts.items() if text)
    if isinstance(context, list):
        return separator.join(_flattened(item, "\n") for item in context).strip()
    return as_text(context)


def _listed(options: Sequence[str]) -> str:
    return "".join(f"\n{x}. {y}" for x, y in zip(ascii_uppercase, options, strict=False))


def _with_options(
    row: Row,
    fields: Mapping[str, Any],
    name: str,
    names: list[str],
    layout: Layout,
    is_placed: bool,
) -> Row:
    """Adds the options in the fields `names`, unless those hold operands or sampled solutions.

    `name` is the answer's field, and `is_placed` says that a template has shown the options.
    """
    answer = as_text(fields.get(name))
    is_letter = looks_like_label(answer.partition(",")[0])
    base, is_named = layout.index_base, layout.options_field or layout.index_base is not None
    if name in _ANSWERS and not is_named and _are_operands_or_samples(fields, name, names):
        letters = ascii_uppercase[: len(names) if len(names) > 1 else None]
        if not (is_letter and re.search(rf"\b[{letters}]\b", answer.upper().replace("_", " "))):
            reason = f"the answer {answer!r:.60} is not an option's letter. Correct it."
            return replace(row, misfit=(names[0], reason) if answer else None)
    try:
        options = read_options(fields, names)
        shown, options = options.texts, options._replace(texts=without_labels(options.texts))
        has_answer = answer and (name, answer) != ("label", "-1")  # -1 marks a withheld label
        key = read_key(name, fields[name], options, base) if has_answer and shown else None
    except KvlabError as error:
        named = re.findall(r"\b[A-Z]\b", answer.upper())
        lists_options = all(re.search(rf"\b{x}[.):]", row.text) for x in {*"AB", *named})
        if names == ["options"] or name not in _ANSWERS or not (is_letter and lists_options):
            raise
        return replace(row, misfit=(names[0], str(error)))  # the question has its own letters
    if is_placed:
        return replace(row, options=options.texts, key=key)
    # Stored answers are found by a digest of the prompts, so the prompts of this layout are fixed.
    if (names, name) != (["options"], "answer"):
        labelled = zip(ascii_uppercase, map(re.escape, shown := options.texts), strict=False)
        if all(re.search(rf"\b{x}[.):]\s*{y}(?!\w)", row.text) for x, y in labelled):
            is_capital = re.fullmatch("[A-Z]", answer)  # which needs no options to be graded
            return row if is_capital else replace(row, options=options.texts, key=key)
    ending = "\nWhich ending is the most plausible?" if names == ["endings"] else ""
    return replace(row, text=row.text + ending + _listed(shown), options=options.texts, key=key)


def _are_operands_or_samples(fields: Mapping[str, Any], name: str, names: list[str]) -> bool:
    if names[0] == "a":
        return len(names) < 3 or all(re.fullmatch(r"[-+\d.,/]*", as_text(fields[x])) for x in names)
    return name == "answer" and bool(_SELDOM_OPTIONS.fullmatch(names[0]))


def _wrong_answer_fields(fields: Mapping[str, Any]) -> list[str]:
    """Returns the fields of GPQA's or SciQ's three wrong options, or none in other layouts."""
    for prefix in ("incorrect_answer_", "distractor"):
        names = [f"{prefix}{n}" for n in (1, 2, 3)]
        if "correct_answer" in fields and any(name in fields for name in names):
            if not all(as_text(fields.get(x)) for x in ("correct_answer", *names)):
                raise KvlabError(
                    "expected a Correct Answer and Incorrect Answers 1 to 3. Complete them."
                )
            return names
    return []


def _with_free_answer(row: Row, fields: Mapping[str, Any], name: str) -> Row:
    """Adds the gold answer of a row without options, and its references if it is a list."""
    may_be_references = row.has_context or row.answer_prefix or name != "answer"
    stored = as_list(fields.get(name)) if may_be_references else fields.get(name)
    if isinstance(stored, dict):
        if not isinstance(stored.get("text"), list):
            raise KvlabError(f"`{name}` is an object. Give text, a number or a list of them.")
        stored = stored["text"]  # SQuAD
    if isinstance(stored, list) and may_be_references:
        references = [text for text in map(as_text, stored) if text]
        is_qa = as_text(fields.get("task")).startswith("qa")  # RULER accepts any one in these
        gold, any_one = ", ".join(references), name == "answers" or is_qa
        return replace(row, gold=gold or None, references=references, any_reference=any_one)
    text = as_text(stored).rpartition("####")[2].strip()
    references = [text] if text and row.answer_prefix else []
    return replace(row, gold=_normalised_number(text) or None, references=references)


def _normalised_number(answer: str) -> str:
    """Rewrites whole numbers such as 1,080, 025 and 70.0 as 1080, 25 and 70."""
    if re.fullmatch(r"-?[1-9]\d{0,2}([,\s]\d{3})+", answer):
        return re.sub(r"[,\s]", "", answer)
    whole = re.fullmatch(r"(-?\d{1,4000})(\.0*)?", answer)  # int() refuses longer numbers
    return str(int(whole[1])) if whole else answer
