"""Decides which fields of a problem's row the model is shown: by a template, or by their names."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvlab.errors import KvlabError, unknown
from kvlab.io.records.fields import as_list, as_text, field_name

# Of the names for a question, the first that a row has is used.
QUESTIONS = ("problem", "question")
OTHER_QUESTIONS = ("question_stem", "input", "query", "prompt", "ctx", "goal", "sentence")
CONTEXTS = ("context", "passage", "article", "story", "paragraph", "document", "body")

# A shell leaves \n as two characters, with which a few LaTeX commands begin too.
_LINE_BREAK = r"\\n(?!(?:abla|e|eg|eq|ot|otin|u|mid|leq|geq|ewline)(?![a-z]))"
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|" + _LINE_BREAK)
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}

# What a question such as "Evaluate this." works on. Beside a word problem, it is the solution.
_OPERANDS = ("expression", "equation", "formula", "function", "code", "input")
_SHORT_WORDS = 4

# The names of fields that describe a problem, and are no part of it.
_ANNOTATIONS = re.compile(
    r"(.*[_/.])?(solution|rationale|explanation|reasoning|response|generation|prediction|cot|id|uid"
    r"|uuid|idx|url|link|split|subset|subject|topic|category|domain|tag|type|level|difficulty"
    r"|status|solve_rate)s?(_\d+)?"
    r"||no\.?|nr|qid|index|ind|row|unnamed:_\d+|_index_level_\d+_"
    r"|(problem|question|row|answer)_(number|num|no|index|letter)"
    r"|dataset|exam|contest|competition|year|date|author|license|version|chapter|page|canary"
    r"|(subject|topic|task|dataset|file|source|exam)_?name|(data|problem|question)_source|lang"
    r"|language|(school)?grade|skills?|categories|subdomain|(sub)?field|discipline|modality"
    r"|meta(data|_info|map_phrases)?|(created|updated)(_at)?|timestamp|is_.*|correctness_.*"
    r"|cot_content|activity_label|question_concept|potential_reason"
    r"|all_classes|max_new_tokens|length_w_model_temp|token_position_answer"  # LongBench, RULER
    r"|instance|original_(question|answer)"  # GSM-Symbolic
    r"|(original)?questionid|totalpossiblepoint|ismultiplechoicequestion|includesdiagram"  # ARC
    r"|(pre_revision|extra_revised|canary|self_reported|revision)_.*"  # the rest are GPQA's
    r"|.*(validator|expert|writer).*|.*_n?ev_\d"
)
# Of those, the ones that a short question may well be about, as in "Was it a leap year?".
_ASKED_ABOUT = ("year", "date", "author", "language", "index", "row", "page", "field")
# These annotate a problem with a name, and may be part of it if they hold a sentence.
_LABELS = re.compile(r"source|src|task|title|part|(note|comment|remark)s?")


def template_fields(template: str) -> list[str]:
    """Returns the names of the fields that a prompt template shows."""
    return [field_name(x) for x in _TEMPLATE_PART.findall(template) if x]


def fill_template(template: str, fields: Mapping[str, Any]) -> str:
    """Replaces each {name} in a prompt template by that field's text."""

    def replacement(part: re.Match[str]) -> str:
        if part[1] is None:
            return _ESCAPES[part[0]]
        if (name := field_name(part[1])) not in fields:
            raise KvlabError(
                f"{unknown('field', name, fields)} If the braces in --prompt-template are text, "
                "double them."
            )
        return _field_text(fields[name])

    if not (text := _TEMPLATE_PART.sub(replacement, template).strip()):
        raise KvlabError("the fields of --prompt-template are empty. Fill them in.")
    return text


def question_in_context(fields: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Returns the text of a row without a template, and the names of the fields that it shows."""
    name = _question_field(fields)
    question, contexts = fields[name].strip(), [x for x in CONTEXTS if x in fields]
    tables = [] if _is_within(fields.get("table"), question) else ["table"]
    operands = _operand_fields(question, fields)
    before = [flattened(fields[x]) for x in contexts] + [_field_text(fields[x]) for x in tables]
    whole = "\n".join([question, *(_field_text(fields[x]) for x in operands)])
    text = "\n\n".join([*(x for x in before if x not in question), whole])
    return text, [*contexts, *tables, name, *operands]


def missing_fields(fields: Mapping[str, Any], names: Sequence[str], prompt: str) -> list[str]:
    """Returns those of the named fields that the prompt lacks, and that the model may need."""
    needed = (x for x in names if not _is_annotation(x, fields, prompt))
    return [x for x in needed if not (_is_solution(x, fields) or _is_within(fields[x], prompt))]


def _field_text(value: Any) -> str:
    """Returns a field as text. Lists and objects are written as JSON, which keeps their shape."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""
    return as_text(value)


def flattened(context: Any, separator: str = "\n\n") -> str:
    """Returns a context as text. The items of its nested lists and objects get a line each."""
    if isinstance(context, dict):
        texts = {key: flattened(value, "\n") for key, value in context.items()}
        return separator.join(f"{key}: {text}" for key, text in texts.items() if text)
    if isinstance(context, list):
        return separator.join(flattened(item, "\n") for item in context).strip()
    return as_text(context)


def _question_field(fields: Mapping[str, Any]) -> str:
    """Returns the name of the field that holds the question, after checking its value."""
    names = [x for x in QUESTIONS if x in fields] or [x for x in OTHER_QUESTIONS if x in fields]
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


def _operand_fields(question: str, fields: Mapping[str, Any]) -> list[str]:
    """Returns the field that a question such as "Evaluate this." points to, if there is one."""
    # "What is 17*3?" and "Capital of Peru?" are short too, but complete.
    is_open = not question.endswith("?") or re.search(r"(?i)\b(this|it)\b", question)
    is_short = len(question.split()) <= _SHORT_WORDS and re.fullmatch(r"\D{,39}", question)
    # "The equation of the line" is what is asked for.
    pointer = r"(?i)\b(the|this|following|given) {}\b(?! (of|for|that|which)\b)"
    names = [x for x in _OPERANDS if not _is_within(fields.get(x), question)]
    names = [x for x in names if (is_short and is_open) or re.search(pointer.format(x), question)]
    # Of two, such as an expression and the code that solves it, neither is plainly meant.
    return names if len(names) == 1 and not _is_solution(names[0], fields) else []


def _is_solution(name: str, fields: Mapping[str, Any]) -> bool:
    """Returns whether a field is where SVAMP, ASDiv or MedMCQA keep their solutions."""
    if "body" in fields:
        return name in ("equation", "formula")
    return name == "exp" and "cop" in fields


def _is_annotation(name: str, fields: Mapping[str, Any], prompt: str) -> bool:
    """Returns whether a field describes the problem, as its subject does, and is no part of it."""
    pointer = "" if name in _ASKED_ABOUT else "(this|these|given) "
    if name and len(prompt) < 80 and re.search(rf"(?i)\b{pointer}{re.escape(name)}\b", prompt):
        return False
    if _LABELS.fullmatch(name):
        return _is_label(name, as_text(fields[name]))
    if name == "length":  # of the context, in LongBench and RULER
        return "context" in fields or "outputs" in fields
    # A repeated name has a suffix such as #2, and a column of row numbers may have no name.
    return bool(_ANNOTATIONS.fullmatch(name.partition("#")[0]))


def _is_label(name: str, text: str) -> bool:
    """Returns whether a field holds a few words, or a title such as "2024 AMC 12A Problem 5"."""
    words = text.split()
    if re.search("[\u3002\uff01\uff1f]", text):  # a sentence in a script without spaces
        return False
    if name in ("source", "src", "title") and 2 * sum(x.islower() for x in words) < len(words) < 13:
        return True
    return len(words) <= (2 if name == "task" else _SHORT_WORDS)


def _is_within(value: Any, prompt: str) -> bool:
    """Returns whether a prompt holds a field's text as whole words, in any case and spacing."""
    if isinstance(items := as_list(value), list):
        return all(_is_within(item, prompt) for item in items)
    if not (text := _field_text(value)):
        return True
    text, prompt = (" ".join(x.lower().split()) for x in (text, prompt))
    if len(text) > 100:  # too long to be there by chance, and slow to compile
        return text in prompt
    return bool(re.search(rf"(?<![0-9a-z]){re.escape(text)}(?![0-9a-z])", prompt))
