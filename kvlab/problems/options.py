"""Reads a multiple-choice problem's options, and works out which option each answer names."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from kvlab.errors import KvlabError
from kvlab.io.records.fields import as_list, as_text

_LIST_FIELDS = ("options", "choices", "endings", "answer_choices", "answer_options", "candidates")
_COLUMN_PREFIXES = ("choice", "option", "answer", "ending", "sol", "op", "")
_LABELLED = re.compile(r"(?s)(?:(?i:option|choice)[ _]?)?\(?([A-Za-z])(?:\s?[.):]\s*(.*))?")

# The ways in which an answer may name an option, as messages word them.
LABEL, TEXT = "an option's label", "an option's text"
_FROM_0, _FROM_1 = "an index from 0", "an index from 1"
_BASES = _FROM_0, _FROM_1


class Options(NamedTuple):
    """The options of one multiple-choice problem."""

    texts: Sequence[str] = ()
    fields: Sequence[str] = ()  # the fields that held the options
    labels: Sequence[str] = ()  # the file's own labels, if it has any
    are_strings: bool = True  # if so, an answer that is a JSON number must be an index


class AnswerKey(NamedTuple):
    """One row's answer, with every way to read it. The other rows decide between them."""

    answer: str
    readings: dict[str, int]  # the option that it names under each reading that fits
    convention: str | None  # the base of an index, if the user or the fields' names give it
    fields: tuple[str, str]  # of the answer and of the options

    def is_clearly(self, reading: str) -> bool:
        """Returns whether a reading fits the answer, and no other names another option."""
        return reading in self.readings and len(set(self.readings.values())) == 1


def option_fields(fields: Mapping[str, Any]) -> list[str]:
    """Returns the names of the fields that may hold a row's options: one list, or a column each."""
    if name := next((x for x in _LIST_FIELDS if as_text(fields.get(x)) not in ("", "[]")), None):
        return [name]
    series = (ascii_lowercase, range(27), range(1, 28))
    for prefix, joint, suffixes in itertools.product(_COLUMN_PREFIXES, ("_", ""), series):
        every = (f"{prefix}{joint}{suffix}" for suffix in suffixes)
        names = list(itertools.takewhile(fields.__contains__, every))
        while names and not as_text(fields[names[-1]]):
            names.pop()
        if len(names) > 1:
            return names
    return []


def read_options(fields: Mapping[str, Any], names: Sequence[str]) -> Options:
    """Reads the options from the fields that `option_fields` named."""
    if len(names) == 1:
        options = _from_list(names[0], fields[names[0]])
    else:
        if "" in (texts := [as_text(fields[name]) for name in names]):
            raise KvlabError(f"the option `{names[texts.index('')]}` is empty. Fill it in.")
        options = Options(texts, names, (), all(isinstance(fields[x], str) for x in names))
    if len(options.texts) > len(ascii_uppercase):
        raise KvlabError(f"{len(options.texts)} options are too many for letters. Keep 26 at most.")
    return options


def without_labels(texts: Sequence[str]) -> Sequence[str]:
    """Removes the letters from options that all start with their own, as AQuA's "A)21" does."""
    found = [_LABELLED.fullmatch(text) for text in texts]
    bare = [x[2] for x, y in zip(found, ascii_uppercase, strict=False) if x and x[1].upper() == y]
    return bare if len(bare) == len(found) > 1 and all(bare) else texts


def looks_like_label(answer: str) -> bool:
    """Returns whether an answer has the form of an option's label: "C", "(c)" or "C. east"."""
    return bool(_LABELLED.fullmatch(answer))


def _from_list(name: str, stored: Any) -> Options:
    if isinstance(stored := as_list(stored), str):
        try:
            stored = json.loads(stored)
        except (ValueError, RecursionError):
            stored = None
    labels: Any = ()
    if isinstance(stored, dict) and "text" in stored:  # ARC on the Hugging Face Hub
        stored, labels = stored["text"], stored.get("label") or ()
    elif isinstance(stored, dict) and all(len(label) == 1 for label in stored):
        labels = sorted(label for label in stored if stored[label] is not None)
        stored = [stored[label] for label in labels]
    elif isinstance(stored, list) and all(isinstance(x, dict) and "text" in x for x in stored):
        stored, labels = [x["text"] for x in stored], [x["label"] for x in stored if "label" in x]
    if not isinstance(stored, list) or any(isinstance(x, dict) for x in stored):
        raise KvlabError(f'`{name}` must be a list, such as ["one", "two"].')
    if not isinstance(labels, list | tuple) or len(labels) not in (0, len(stored)):
        raise KvlabError(f"`{name}` must have one label for each option. Correct it.")
    while name == "options" and stored and stored[-1] == "N/A":  # MMLU-Pro's padding
        stored = stored[:-1]
    texts, labels = [*map(as_text, stored)], [as_text(x).upper() for x in labels[: len(stored)]]
    return Options(texts, [name], labels, all(isinstance(x, str) for x in stored))


def read_key(field: str, stored: Any, options: Options, base: int | None = None) -> AnswerKey:
    """Lists the ways in which the answer in `field` names an option. Indices start at `base`."""
    answer, count, readings = as_text(stored), len(options.texts), {}
    letters = list(ascii_uppercase[:count])
    labelled = _LABELLED.fullmatch(answer)
    label = labelled[1].upper() if labelled else answer
    labels = options.labels if label in options.labels else letters
    rest = labelled and labelled[2]
    if label in labels and (not rest or rest == options.texts[labels.index(label)]):
        readings[LABEL] = labels.index(label)
    for form in (str, str.lower, lambda x: re.sub(r"\.0+$", "", x)):  # the last makes 3.0 equal 3
        if same := [n for n, text in enumerate(options.texts) if form(text) == form(answer)]:
            break
    if len(same) == 1:
        readings[TEXT] = same[0]
    if whole := re.fullmatch(r"(\d{1,2})(\.0*)?", answer):
        indices = {x: int(whole[1]) - n for n, x in enumerate(_BASES) if base in (None, n)}
        readings |= {reading: n for reading, n in indices.items() if 0 <= n < count}
    if not readings:
        raise KvlabError(
            f"the answer {answer!r:.60} is not the letter, index or text of one of the {count} "
            f"options. Correct it, or rename `{options.fields[0]}` if it holds no options."
        )
    convention = _convention(field, options) if base is None else _BASES[base]
    is_index = not isinstance(stored, str) and options.are_strings
    if options.fields[0] == "choices" and is_index and _FROM_0 in readings:  # as in MMLU
        readings.pop(TEXT, None)
    if convention in readings and (is_index or field != "answer" or base is not None):
        readings.pop(TEXT, None)
    return AnswerKey(answer, readings, convention, (field, options.fields[0]))


def _convention(field: str, options: Options) -> str | None:
    """Returns the base of an index where numbered columns or one benchmark's own names give it."""
    first = options.fields[0]
    if (field, first) == ("answer", "option1"):  # WinoGrande
        return _FROM_1
    is_published = (field, first) in (("label", "endings"), ("label", "sol1"))  # HellaSwag, PIQA
    return _FROM_0 if is_published or field == "answer_index" or first.endswith("0") else None


def resolve_keys(keys: Mapping[str, AnswerKey]) -> dict[str, str]:
    """Maps each row's place to its gold letter. One reading must fit rows with the same fields."""
    letters: dict[str, str] = {}
    for fields in dict.fromkeys(key.fields for key in keys.values()):
        letters |= _resolve({place: key for place, key in keys.items() if key.fields == fields})
    return letters


def _resolve(keys: Mapping[str, AnswerKey]) -> dict[str, str]:
    fitting = [LABEL, TEXT, _FROM_0, _FROM_1]
    for place, key in keys.items():
        if not (still := [reading for reading in fitting if reading in key.readings]):
            if all(x.is_clearly(LABEL) or x.is_clearly(TEXT) for x in keys.values()):
                return {at: ascii_uppercase[max(x.readings.values())] for at, x in keys.items()}
            raise KvlabError(
                f"{place}: the answer {key.answer!r:.60} is {' or '.join(key.readings)}, but "
                f"each answer before it is {' or '.join(fitting)}. Write the answers as letters."
            )
        fitting = still
    reading = LABEL if LABEL in fitting else _choose_reading(keys, fitting)
    return {place: ascii_uppercase[key.readings[reading]] for place, key in keys.items()}


def _choose_reading(keys: Mapping[str, AnswerKey], fitting: list[str]) -> str:
    """Picks one of the readings that fit every row, and refuses if they name different options."""
    convention = next(iter(keys.values())).convention
    if convention and _FROM_0 in fitting and _FROM_1 in fitting:
        fitting = [reading for reading in fitting if reading in (convention, TEXT)]
    remedy = "Give --index-base 0 or 1, or write the answers as letters."
    for place, key in keys.items():
        if len({key.readings[reading] for reading in fitting}) > 1:
            raise KvlabError(
                f"{place}: the answer {key.answer!r} may be {' or '.join(fitting)}, and no row "
                f"shows which. {remedy}"
            )
    # Without an answer of 1, one index past the end is as likely to be a mistake.
    if fitting == [_FROM_1] != [convention] and all(x.readings[_FROM_1] for x in keys.values()):
        last = max(keys, key=lambda place: _FROM_0 not in keys[place].readings)
        raise KvlabError(
            f"{last}: the answer {keys[last].answer!r} is past the last option, unless the "
            f"answers count from 1. {remedy}"
        )
    return fitting[0]
