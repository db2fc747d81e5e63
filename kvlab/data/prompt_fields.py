"""Decides which fields of a problem's row the model is shown: by a template, or by their names."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvlab.data.options import as_list, as_text
from kvlab.errors import KvlabError, unknown
from kvlab.io.records import field_name

# A shell leaves \n as two characters. Before a small letter it is LaTeX, as in \neq.
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\\n(?![a-z])|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}

# What a question such as "Evaluate this." works on. Beside a word problem, it is the solution.
_OPERANDS = ("expression", "equation", "formula", "function", "code", "input")
_SHORT_WORDS = 4

# The names of fields that describe a problem, and are no part of it.
_ANNOTATIONS = re.compile(
    r"(.*[_/.])?(solution|rationale|explanation|reasoning|response|generation|prediction|id|uid|uuid"
    r"|idx|url|link|split|subset|subject|topic|category|domain|tag|type|level|difficulty)s?"
    r"||no\.?|nr|qid|index|ind|row|unnamed:_\d+|(problem|question|row)_(number|num|no|index)"
    r"|sourcename|dataset|exam|contest|competition|year|date|author|license|version|status"
    r"|(subject|topic|task|dataset|file|source)_name|(data|problem|question)_source|lang|language"
    r"|grade|skills?|categories|subdomain|subfield|discipline|meta(data|_info)?|cot"
    r"|cot_content|(created|updated)(_at)?|timestamp|activity_label|all_classes|max_new_tokens"
    r"|length_w_model_temp|token_position_answer"
    r"|(pre_revision|extra_revised|canary|self_reported|revision)_.*"  # the rest are GPQA's
    r"|.*(validator|expert|writer).*|.*_n?ev_\d"
)
# These annotate a problem with a word or two, and may be part of it if they hold a sentence.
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
        return field_text(fields[name])

    if not (text := _TEMPLATE_PART.sub(replacement, template).strip()):
        raise KvlabError("the fields of --prompt-template are empty. Fill them in.")
    return text


def field_text(value: Any) -> str:
    """Returns a field as text. Lists and objects are written as JSON, which keeps their shape."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""
    return as_text(value)


def material_fields(question: str, fields: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the fields that plainly belong before a question, its table, and those after it."""

    def lacking(names: Sequence[str]) -> list[str]:
        return [x for x in names if not _is_within(fields.get(x), question)]

    is_short = len(question.split()) <= _SHORT_WORDS and len(question) < 40
    operands = [
        name
        for name in lacking(_OPERANDS)
        if is_short or re.search(rf"(?i)\b(the|this|following|given) {name}\b", question)
    ]
    # Of two, such as an expression and the code that solves it, neither is plainly meant.
    return lacking(["table"]), operands if len(operands) == 1 else []


def missing_fields(fields: Mapping[str, Any], names: Sequence[str], prompt: str) -> list[str]:
    """Returns those of the named fields that the prompt lacks, and that the model may need."""
    needed = (x for x in names if not _is_annotation(x, fields, prompt))
    return [x for x in needed if not _is_within(fields[x], prompt)]


def _is_annotation(name: str, fields: Mapping[str, Any], prompt: str) -> bool:
    if (
        name
        and len(prompt) < 80
        and re.search(rf"(?i)\b(this|these|given) {re.escape(name)}\b", prompt)
    ):
        return False  # as in "Which weekday was this date?"
    if _LABELS.fullmatch(name):
        text = as_text(fields[name])
        return len(text.split()) <= _SHORT_WORDS and not re.search("[\u3002\uff01\uff1f]", text)
    if name == "length":  # of the context, in LongBench and RULER
        return "context" in fields or "outputs" in fields
    # A repeated name has a suffix such as #2, and a column of row numbers may have no name.
    return bool(_ANNOTATIONS.fullmatch(name.partition("#")[0]))


def _is_within(value: Any, prompt: str) -> bool:
    """Returns whether a prompt holds a field's text as whole words, in any case and spacing."""
    if isinstance(items := as_list(value), list):
        return all(_is_within(item, prompt) for item in items)
    if not (text := field_text(value)):
        return True
    text, prompt = (" ".join(x.lower().split()) for x in (text, prompt))
    if len(text) > 100:  # too long to be there by chance, and slow to compile
        return text in prompt
    return bool(re.search(rf"(?<![0-9a-z]){re.escape(text)}(?![0-9a-z])", prompt))
