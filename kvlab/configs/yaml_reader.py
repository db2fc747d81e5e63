"""Reads settings from YAML, within limits and without YAML 1.1's implicit types.

PyYAML reads `0100` as 64, `1:30` as 90, `no` as False and `2024-01-02` as a date, and keeps the
last of two equal keys. Here it only parses, and a scalar's type follows from its setting.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from kvlab.configs.limits import ambiguous_count
from kvlab.errors import KvlabError
from kvlab.io.records import DEEPEST, field_name

LONGEST_CONFIG = 2**18  # characters
MOST_VALUES = 10_000  # keys and values, with every alias expanded
LONGEST_NUMBER = 100  # characters

# From a dotted key to `str` for text, `int` for whole numbers, or None for anything else.
KindOf = Callable[[str], type | None]

_STANDARD_TAG, _UNQUOTED = "tag:yaml.org,2002:", "unquoted"
_TAGS = {"map", "seq", "str", "int", "float", "bool", "null"}
_NULLS = ("", "~", "null", "Null", "NULL")
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*")
_PREFIXED = re.compile(r"[-+]?0(x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def parse_yaml(text: str, source: str, kind_of: KindOf, key: str = "") -> Any:
    """Returns plain data, with keys in their usual spelling.

    Args:
        source: The file or flag, for messages.
        key: The setting whose value `text` is, if it is not a whole file.
    """
    if len(text) > LONGEST_CONFIG:
        raise KvlabError(f"{source} is past the limit of {LONGEST_CONFIG:,} characters. Cut it.")
    try:
        root = yaml.compose(text, _Composer)
        return root and _Builder(text, kind_of).build(root, key, depth=0)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: a bad \U escape
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark and not key else source
        problem = getattr(error, "problem", error)
        remedy = "Replace its no-break spaces (U+00A0)" if "\xa0" in text else "Correct it"
        raise KvlabError(f"{place}: {problem}. {remedy}.") from None


def setting_name(key: str) -> str:
    """Normalises a dotted key, so that `Train.Batch Size` becomes `train.batch_size`."""
    return ".".join(map(field_name, key.split(".")))


def _yaml_error(problem: str, where: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def _check_size(values: int, depth: int, where: Any) -> None:
    if values > MOST_VALUES:
        raise _yaml_error(
            f"past the limit of {MOST_VALUES:,} keys and values, aliases included", where
        )
    if depth > DEEPEST:
        raise _yaml_error(
            f"nested past the limit of {DEEPEST} levels, or an alias holds itself", where
        )


class _Composer(yaml.BaseLoader):
    """Builds the graph of nodes, and stops as soon as it passes a limit."""

    _values = _depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        unquoted = kind is yaml.ScalarNode and implicit[0]
        return _UNQUOTED if unquoted else super().resolve(kind, value, implicit)

    def fetch_flow_collection_start(self, token: Any) -> None:
        # The scanner looks far ahead of the composer, in time quadratic in the depth.
        if self.flow_level > DEEPEST:
            _check_size(0, self.flow_level, self.tokens[-1])
        super().fetch_flow_collection_start(token)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        _check_size(self._values, self._depth, self.peek_event())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Builder:
    """Turns nodes into values. An alias is built again at each use, and counts each time."""

    def __init__(self, text: str, kind_of: KindOf) -> None:
        self._text, self._kind_of = text, kind_of
        self._values = 0
        self._lines: dict[str, int] = {}  # where each setting stands

    def build(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, key, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, key)
        mapping = {}
        for name, (key_node, value) in self._entries(node, depth).items():
            dotted, line = f"{key}.{name}" if key else name, key_node.start_mark.line + 1
            mapping[name] = self.build(value, dotted, depth + 1)
            if not isinstance(value, yaml.MappingNode):
                if dotted in self._lines:
                    first = self._lines[dotted]
                    raise _yaml_error(
                        f"{dotted!r} is set twice, here and on line {first}", key_node
                    )
                self._lines[dotted] = line
        return mapping

    def _visit(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        _check_size(self._values, depth, node)
        if node.tag != _UNQUOTED and node.tag.removeprefix(_STANDARD_TAG) not in _TAGS:
            raise _yaml_error(f"there is no constructor for the tag {node.tag!r:.80}", node)

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Returns a mapping's own entries, over those that `<<` merges in."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._visit(key, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise _yaml_error("a setting's name must be text", key)
            if (name := setting_name(key.value)) in own:
                raise _yaml_error(f"{name!r} is set twice", key)
            own[name] = key, value
        if "<<" in own:
            _, merged = own.pop("<<")
            for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                self._visit(other, depth + 1)
                if not isinstance(other, yaml.MappingNode):
                    raise _yaml_error("<< merges only mappings", other)
                own = self._entries(other, depth + 1) | own
        return own

    def _scalar(self, node: yaml.ScalarNode, key: str) -> Any:
        text, kind = node.value, self._kind_of(key)
        if node.tag == f"{_STANDARD_TAG}str":
            return text
        start, end = node.start_mark.index, node.end_mark.index
        before, after = self._text[max(start - 2, 0) : start], self._text[end : end + 80]
        if kind is str and re.match(r" +##+\S* *(\n|$)", after):  # GSM8K's answer marker is ####
            raise _yaml_error(f"# starts a comment, so the value of {key} needs quotes", node)
        if re.fullmatch(r"\d,", before) and re.fullmatch(r"0\d\d", text):
            raise _yaml_error(f"a comma splits a number of {key}; write it without", node)
        if text in _NULLS:
            return None
        if kind is str:
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if not (_FLOAT.fullmatch(text) or _PREFIXED.fullmatch(text)):
            return text  # a true-or-false setting itself reads yes, no, on and off
        if len(text) > LONGEST_NUMBER:
            raise _yaml_error(f"{key} is past the limit of {LONGEST_NUMBER} digits", node)
        if kind is int and (doubt := ambiguous_count(text)):
            raise _yaml_error(f"{key} = {doubt}", node)
        if _PREFIXED.fullmatch(text):
            return int(text, 0)
        return (int if _DECIMAL.fullmatch(text) else float)(text.replace("_", ""))
