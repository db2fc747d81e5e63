"""Finds a problem's question, options and answer among the fields of a benchmark's row."""

import random
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from kvlab.errors import KvlabError, advice
from kvlab.io.records.fields import as_list, as_text, field_name, is_repeated
from kvlab.io.text_files import is_unicode
from kvlab.problems import Problem, prompt_fields
from kvlab.problems.options import (
    AnswerKey,
    looks_like_label,
    option_fields,
    read_key,
    read_options,
    without_labels,
)
from kvlab.problems.prompt_fields import CONTEXTS, OTHER_QUESTIONS, QUESTIONS, template_fields

INSTRUCTION = "\nReason step by step, and put your final answer within \\boxed{}."

# Of the names for an answer, the first that a row has is used. The `_KEYS` can only name an option.
_ANSWERS = ("answer", "answers", "outputs", "correct_answer", "final_answer", "target", "gold")
_KEYS = ("answerkey", "answer_key", "answer_index", "answer_idx", "correct", "cop", "label")
_HEADER_FIELDS = (*QUESTIONS, *OTHER_QUESTIONS, "answer", "correct_answer", "options")

# Beside `answer`, these fields more often hold operands or sampled solutions than options.
_SELDOM_OPTIONS = re.compile(r"candidates|(op|sol|answer)_?\w")


def check_text(name: str, value: object) -> None:
    """Refuses an argument that is neither a string nor None."""
    if not isinstance(value, str | None):
        raise KvlabError(f"{name} must be a string, not {value!r:.60}.")


@dataclass(frozen=True)
class Layout:
    """The user's description of a problems file. A None is inferred from the fields' names."""

    prompt_template: str | None = None  # such as "{question}\n{expression}"
    answer_field: str | None = None
    options_field: str | None = None
    index_base: int | None = None  # the index of the first option
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        for name in ("prompt_template", "answer_field", "options_field"):
            check_text(name, getattr(self, name))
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


class ProblemRow:
    """One row of a problems file, parsed as far as it can be without the other rows."""

    gold: str | None = None
    options: Sequence[str] = ()
    key: AnswerKey | None = None  # stands for `gold` until the whole file has been seen
    rejected_options: tuple[str, str] | None = None  # their field, and why the answer names none
    references: Sequence[str] = ()
    any_reference: bool = False

    def __init__(self, stated: Mapping[str, Any], shuffler: random.Random, layout: Layout) -> None:
        """Parses the fields. `shuffler` orders options that are stored with the right one first."""
        if isinstance(nested := stated.get("question"), dict) and "stem" in nested:  # ARC's own
            stated = {**stated, "question": nested["stem"], "choices": nested.get("choices")}
        fields, answer = _with_answer_field(stated, layout.answer_field)
        self._fields, self._answer_field, self._layout = fields, answer, layout
        if layout.options_field is None:
            self._option_fields = option_fields(fields)
        else:
            self._option_fields = [_named_field(fields, layout.options_field, "--options-field")]
        if template := layout.prompt_template:
            self._shown = template_fields(template)
            self.text = prompt_fields.fill_template(template, {**stated, **self._placed_options()})
        else:
            self.text, self._shown = prompt_fields.question_in_context(fields)
        contexts = [fields[x] for x in CONTEXTS if x in fields and x in self._shown]
        self.has_context = any(map(prompt_fields.flattened, contexts))
        self.has_blank_context = bool(contexts) and not (template or self.has_context)
        self.answer_prefix = as_text(fields.get("answer_prefix"))
        self.solution = _solution(stated, answer)
        used = [*self._shown, answer, "answer_prefix", *self._read_answer(shuffler)]
        if twice := [x for x in used if is_repeated(stated, x)]:
            raise KvlabError(f"two fields are named {twice[0]!r}. Rename one.")
        if not is_unicode(self.text + self.answer_prefix):
            raise KvlabError("the problem is not valid Unicode. Save the file as UTF-8.")
        if not template:
            self._refuse_unused([x for x in fields if x not in used])

    def problem(self, gold: str | None, instruction: str | None) -> Problem:
        """Returns the row's problem. An `instruction` of None asks for a boxed answer."""
        if instruction is None:  # an answer prefix leaves no room for reasoning or a box
            instruction = "" if self.answer_prefix else INSTRUCTION
        return Problem(
            self.text + instruction + (f"\n{self.answer_prefix}" if self.answer_prefix else ""),
            gold,
            len(self.options),
            self.options,
            self.references,
            self.any_reference,
            self.answer_prefix,
            bool(self.references and (self.has_context or self.answer_prefix)),
            self.solution,
        )

    def _placed_options(self) -> dict[str, str]:
        """Returns the lettered text of a list of options that the template shows, by its field."""
        names = self._option_fields
        is_shown = len(names) == 1 and names[0] in self._shown
        if not (is_shown and isinstance(as_list(self._fields[names[0]]), list | dict)):
            return {}
        return {names[0]: _listed(without_labels(read_options(self._fields, names).texts))}

    def _read_answer(self, shuffler: random.Random) -> list[str]:
        """Reads the gold answer and any options. Returns the fields that held the options."""
        fields, name = self._fields, self._answer_field
        if wrong := _wrong_answer_fields(fields):
            names = ["correct_answer", *wrong]
            order = shuffler.sample(range(len(names)), len(names))
            self.options = [as_text(fields[names[n]]) for n in order]
            self.gold = ascii_uppercase[order.index(0)]
            self.text += _listed(self.options)
            return names
        if self._option_fields:
            self._read_options()
        if not self.options and (name in _ANSWERS or re.fullmatch("[A-Z]", as_text(fields[name]))):
            self._read_free_answer()
        return [] if self.rejected_options else self._option_fields

    def _read_options(self) -> None:
        """Adds the options to the text, unless their fields hold operands or sampled solutions."""
        fields, name, names = self._fields, self._answer_field, self._option_fields
        answer = as_text(fields.get(name))
        is_letter = looks_like_label(answer.partition(",")[0])
        if self._may_be_no_options():
            letters = ascii_uppercase[: len(names) if len(names) > 1 else None]
            if not (is_letter and re.search(rf"\b[{letters}]\b", answer.upper().replace("_", " "))):
                reason = f"the answer {answer!r:.60} is not an option's letter. Correct it."
                self.rejected_options = (names[0], reason) if answer else None
                return
        try:
            stored = read_options(fields, names)
            bare = stored._replace(texts=without_labels(stored.texts))
            if bare.texts and answer and (name, answer) != ("label", "-1"):  # a withheld label
                self.key = read_key(name, fields[name], bare, self._layout.index_base)
        except KvlabError as error:
            letters_named = {*"AB", *re.findall(r"\b[A-Z]\b", answer.upper())}
            has_own_letters = all(re.search(rf"\b{x}[.):]", self.text) for x in letters_named)
            if names == ["options"] or name not in _ANSWERS or not (is_letter and has_own_letters):
                raise
            self.rejected_options = names[0], str(error)
            return
        self.options = bare.texts
        if names[0] in self._shown:  # by the template
            return
        labelled = zip(ascii_uppercase, map(re.escape, bare.texts), strict=False)
        # Saved answers are found by a digest of the prompts, so those of this layout stay as is.
        if (names, name) == (["options"], "answer"):
            self.text += _listed(stored.texts)
        elif not all(re.search(rf"\b{x}[.):]\s*{y}(?!\w)", self.text) for x, y in labelled):
            self.text += "\nWhich ending is the most plausible?" if names == ["endings"] else ""
            self.text += _listed(bare.texts)
        elif re.fullmatch("[A-Z]", answer):  # the question lists them, and a capital needs none
            self.options, self.key = (), None

    def _may_be_no_options(self) -> bool:
        """Returns whether fields that are named like options may hold operands or solutions."""
        layout, name, names = self._layout, self._answer_field, self._option_fields
        if name not in _ANSWERS or layout.options_field or layout.index_base is not None:
            return False
        if names[0] == "a":
            texts = (as_text(self._fields[x]) for x in names)
            return len(names) < 3 or all(re.fullmatch(r"[-+\d.,/]*", x) for x in texts)
        return name == "answer" and bool(_SELDOM_OPTIONS.fullmatch(names[0]))

    def _read_free_answer(self) -> None:
        """Reads the gold answer of a row without options, and its references if it is a list."""
        fields, name = self._fields, self._answer_field
        may_be_references = self.has_context or self.answer_prefix or name != "answer"
        stored = as_list(fields.get(name)) if may_be_references else fields.get(name)
        if isinstance(stored, dict) and not isinstance(stored := stored.get("text"), list):  # SQuAD
            raise KvlabError(f"`{name}` is an object. Give text, a number or a list of them.")
        if isinstance(stored, list) and may_be_references:
            self.references = [text for text in map(as_text, stored) if text]
            self.gold = ", ".join(self.references) or None
            # RULER accepts any one reference in its question-answering tasks.
            self.any_reference = name == "answers" or as_text(fields.get("task")).startswith("qa")
        else:
            text = as_text(stored).rpartition("####")[2].strip()
            self.references = [text] if text and self.answer_prefix else []
            self.gold = _normalised_number(text) or None

    def _refuse_unused(self, unused: list[str]) -> None:
        """Refuses a row with a second, different answer, or with text that the prompt lacks."""
        fields, name = self._fields, self._answer_field
        same = ("", self.gold, as_text(fields.get(name)))
        for other in [x for x in _ANSWERS if x in unused] if self.gold and not self.options else ():
            if _normalised_number(as_text(fields[other])) not in same:
                remedy = advice(
                    "name the answer with --answer-field",
                    f"give a --prompt-template if the model needs `{other}`",
                    "remove one",
                )
                raise KvlabError(f"`{name}` and `{other}` differ. {remedy}")
        names = [x for x in unused if x not in (*_ANSWERS, *_KEYS)]
        if missing := prompt_fields.missing_fields(fields, names, self.text):
            without = "\\n\\n".join(f"{{{x}}}" for x in self._shown)
            whole = without + "".join(f"\\n{{{x}}}" for x in missing[:5])
            remedies = [
                f"say what it is shown: --prompt-template {shlex.quote(whole)}, or "
                f"{shlex.quote(without)} to do without"
            ]
            if not self.options and any(isinstance(as_list(fields[x]), list) for x in missing):
                remedies.append("name a list of options with --options-field")
            remedy = advice(*remedies, "move what it needs into the question, and remove the rest")
            raise KvlabError(f"the model may need `{'`, `'.join(missing):.400}`. {remedy}")


def _with_answer_field(
    fields: Mapping[str, Any], given: str | None
) -> tuple[Mapping[str, Any], str]:
    """Returns the fields and the answer's name. One that the user names replaces all others."""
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


def _solution(fields: Mapping[str, Any], answer_name: str) -> str:
    """Returns the field `solution`, or else an answer with working before its ####, as in GSM8K."""
    solution, answer = fields.get("solution"), as_text(fields.get(answer_name))
    if isinstance(solution, str) and solution.strip():
        return solution.strip()
    return answer if answer.rpartition("####")[0] else ""


def _listed(options: Sequence[str]) -> str:
    return "".join(f"\n{x}. {y}" for x, y in zip(ascii_uppercase, options, strict=False))


def _normalised_number(answer: str) -> str:
    """Rewrites whole numbers such as 1,080, 025 and 70.0 as 1080, 25 and 70."""
    if re.fullmatch(r"-?[1-9]\d{0,2}([,\s]\d{3})+", answer):
        return re.sub(r"[,\s]", "", answer)
    whole = re.fullmatch(r"(-?\d{1,4000})(\.0*)?", answer)  # int() refuses longer numbers
    return str(int(whole[1])) if whole else answer
