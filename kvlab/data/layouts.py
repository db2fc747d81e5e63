"""Finds a problem's context, question, options and answer among the fields of a benchmark's row."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from kvlab.data.options import LIST_FIELDS, Key, as_list, as_text, read_key, read_options
from kvlab.errors import KvlabError
from kvlab.io.text_files import is_unicode

# Of the names for a question or an answer, the first that a row has is used.
_QUESTIONS = ("problem", "question")
_OTHER_QUESTIONS = ("question_stem", "input", "query", "prompt", "ctx", "goal", "sentence")
_CONTEXTS = ("context", "passage", "article", "story", "paragraph", "document", "body")
_ANSWERS = ("answer", "answers", "outputs", "correct_answer", "final_answer", "target", "gold")
_KEYS = ("answerkey", "answer_key", "answer_index", "answer_idx", "correct", "cop", "label")
FIELDS = (*_QUESTIONS, *_OTHER_QUESTIONS, *_CONTEXTS, *_ANSWERS, *_KEYS, *LIST_FIELDS)

# Worked solutions and provenance, which no model should be shown.
_NEVER_SHOWN = re.compile(r"(.*_)?(solution|rationale|explanation|cot_content|equation|url|id)s?")
_LONG_WORDS, _LONG_CHARACTERS = 5, 60


@dataclass(frozen=True)
class Row:
    text: str  # the context, the question and the options
    gold: str | None
    unused: Sequence[str]  # long text fields that are not part of the problem
    options: Sequence[str] = ()
    key: Key | None = None  # stands in for `gold` until the whole file has been seen
    references: Sequence[str] = ()
    any_reference: bool = False
    answer_prefix: str = ""
    has_context: bool = False


def read_row(fields: Mapping[str, Any], shuffler: random.Random) -> Row:
    """`shuffler` orders the options of a layout that always lists the right one first."""
    if isinstance(nested := fields.get("question"), dict) and "stem" in nested:  # ARC's own files
        fields = {**fields, "question": nested["stem"], "choices": nested.get("choices")}
    question = _question(fields)
    contexts = [_context(fields, name) for name in _CONTEXTS]
    has_context, contexts = any(contexts), [x for x in contexts if x not in question]
    text, prefix = "\n\n".join([*contexts, question]), as_text(fields.get("answer_prefix"))
    name = next((x for x in (*_ANSWERS, *_KEYS) if as_text(fields.get(x))), "answer")
    found: dict[str, Any] = {"gold": None}
    if shuffled := _right_and_wrong_answers(fields):
        order = shuffler.sample(range(len(shuffled)), len(shuffled))
        found = {"gold": ascii_uppercase[order.index(0)], "options": [shuffled[n] for n in order]}
    elif (options := read_options(fields, as_text(fields.get(name)))).texts:
        found["options"] = options.texts
        if as_text(fields.get(name)) and (name, as_text(fields[name])) != ("label", "-1"):
            found["key"] = read_key(name, fields[name], options)  # -1 marks a withheld label
        if options.fields == ["endings"]:
            text += "\nWhich ending is the most plausible?"
    elif "answer" in fields or name in _ANSWERS or re.fullmatch("[A-Z]", as_text(fields[name])):
        name = "answer" if "answer" in fields else name
        found = _free_answer(name, fields, bool(contexts or prefix))
    listed = zip(ascii_uppercase, found.get("options", ()), strict=False)
    text += "".join(f"\n{letter}. {option}" for letter, option in listed)
    if not is_unicode(text + prefix):
        raise KvlabError("the problem is not valid Unicode. Save the file as UTF-8.")
    known = {name, "answer_prefix", *LIST_FIELDS, *_CONTEXTS}
    unused = [x for x, value in fields.items() if x not in known and _is_left_out(x, value, text)]
    return Row(text, unused=unused, answer_prefix=prefix, has_context=has_context, **found)


def _question(fields: Mapping[str, Any]) -> str:
    names = [x for x in _QUESTIONS if x in fields] or [x for x in _OTHER_QUESTIONS if x in fields]
    if not names:
        raise KvlabError(
            f"no `problem` or `question` text among {list(fields)}. Add or rename one."
        )
    name = next((x for x in names if as_text(fields[x])), names[0])
    if not as_text(question := fields[name]):
        raise KvlabError(f"`{name}` is empty. Fill it in, or delete the row.")
    if not isinstance(question, str):
        raise KvlabError(f"`{name}` must be text, but is {question!r:.60}. Write it as a string.")
    if re.fullmatch(r"(?i)(grand )?(total|sum):?", question.strip()):
        raise KvlabError("this is a spreadsheet's total, and no problem. Delete the row.")
    return question.strip()


def _context(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    parts = value if isinstance(value, list) else [value]
    if any(isinstance(part, list | dict) for part in parts):
        raise KvlabError(
            f"`{name}` must be text or a list of texts, but is {value!r:.60}. Join it into one "
            "string, or rename it if the model should not see it."
        )
    return "\n\n".join(map(as_text, parts))


def _right_and_wrong_answers(fields: Mapping[str, Any]) -> list[str]:
    """Returns GPQA's or SciQ's four options, the right one first, or none in other layouts."""
    for prefix in ("incorrect_answer_", "distractor"):
        names = [f"{prefix}{n}" for n in (1, 2, 3)]
        if "correct_answer" in fields and any(name in fields for name in names):
            if not all(texts := [as_text(fields.get(x)) for x in ("correct_answer", *names)]):
                raise KvlabError(
                    "expected a Correct Answer and Incorrect Answers 1 to 3. Complete them."
                )
            return texts
    return []


def _free_answer(name: str, fields: Mapping[str, Any], has_context: bool) -> dict[str, Any]:
    stored = as_list(fields.get(name)) if has_context or name != "answer" else fields.get(name)
    if isinstance(stored, dict):
        if not isinstance(stored.get("text"), list):
            raise KvlabError(f"`{name}` is an object. Give text, a number or a list of them.")
        stored = stored["text"]  # SQuAD
    if isinstance(stored, list) and (has_context or name != "answer"):
        references = [text for text in map(as_text, stored) if text]
        is_qa = as_text(fields.get("task")).startswith("qa")  # as RULER scores these tasks
        return {
            "gold": ", ".join(references) or None,
            "references": references,
            "any_reference": name == "answers" or is_qa,
        }
    gold = _plain(as_text(stored).rpartition("####")[2].strip())
    is_phrase = has_context and re.fullmatch(r"[^\W\d][\w\s.,'-]+", gold)
    return {"gold": gold or None, "references": [gold] if is_phrase else []}


def _plain(answer: str) -> str:
    """1,080 and 025 and 70.0 as they are usually written."""
    if re.fullmatch(r"-?[1-9]\d{0,2}([,\s]\d{3})+", answer):
        return re.sub(r"[,\s]", "", answer)
    whole = re.fullmatch(r"(-?\d{1,4000})(\.0*)?", answer)  # int() refuses longer numbers
    return str(int(whole[1])) if whole else answer


def _is_left_out(name: str, value: Any, shown: str) -> bool:
    text = as_text(value := as_list(value))
    words = len(text.split(maxsplit=_LONG_WORDS))
    is_long = words >= _LONG_WORDS or (len(text) >= _LONG_CHARACTERS and "://" not in text)
    if _NEVER_SHOWN.fullmatch(name) or (name == "source" and words < _LONG_WORDS):
        return False
    is_list = (
        isinstance(value, list) and len(value) > 1 and isinstance(value[0], str)
    )  # of options?
    is_prose = is_long and any(map(str.isalpha, text))
    return (is_list or is_prose) and text.lower() not in shown.lower()
