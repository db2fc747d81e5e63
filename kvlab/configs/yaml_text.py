"""Reads and writes settings as YAML 1.2, with limits on their size and depth.

ruamel.yaml parses the text. The values are built here, because a scalar's type depends on its
setting (`007` is text for `data.split`), and because keys that differ only in spelling are equal.
"""

import contextlib
import io
import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from kvlab.configs.limits import ambiguous_count
from kvlab.errors import KvlabError
from kvlab.io.records import DEEPEST, field_name

LONGEST_CONFIG = 2**18  # characters
_MAX_VALUES = 10_000  # keys and values, with every alias expanded
_MAX_DIGITS = 100

# From a dotted key to `str` for text, `int` for whole numbers, or None for anything else.
KindOf = Callable[[str], type | None]

_HASHES = re.compile(r"( *:)? +##+\S* *$", re.MULTILINE)
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(map|seq|str|int|float|bool|null)")


def to_yaml(settings: Any) -> str:
    """Returns plain data as YAML, with its keys in their order."""
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.default_flow_style = yaml.sort_base_mapping_type_on_output = False
    yaml.allow_unicode, yaml.width = False, LONGEST_CONFIG  # escapes, and no folded lines
    yaml.dump(settings, text := io.StringIO())
    return text.getvalue()


def parse_yaml(text: str, source: str, kind_of: KindOf, key: str = "") -> Any:
    """Returns the plain data in `text`, with its keys normalised by `setting_name`.

    Args:
        source: The file or flag, for messages.
        kind_of: Tells which settings hold text, and which whole numbers.
        key: The setting whose value `text` is, if it is not a whole file.
    """
    if len(text) > LONGEST_CONFIG:
        raise KvlabError(f"{source} is past the limit of {LONGEST_CONFIG:,} characters. Cut it.")
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer
    try:
        root = yaml.compose(text)
        return root and _Builder(text, kind_of).build(root, key, depth=0)
    # A bad \U escape raises ValueError or OverflowError, and an unknown %YAML an AssertionError.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark and not key else source
        problem = getattr(error, "problem", error)
        remedy = "Replace its no-break spaces (U+00A0)" if "\xa0" in text else "Correct it"
        raise KvlabError(f"{place}: {problem}. {remedy}.") from None


def setting_name(key: str) -> str:
    """Normalises a dotted key, so that `Train.Batch Size` becomes `train.batch_size`."""
    return ".".join(map(field_name, key.split(".")))


def _yaml_error(problem: str, where: Any) -> YAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def _check_size(values: int, depth: int, where: Any) -> None:
    if values > _MAX_VALUES:
        problem = f"past the limit of {_MAX_VALUES:,} keys and values, aliases included"
        raise _yaml_error(problem, where)
    if depth > DEEPEST:
        problem = f"nested past the limit of {DEEPEST} levels, or an alias holds itself"
        raise _yaml_error(problem, where)


class _Composer(Composer):
    """Builds the graph of nodes, and stops at the first that passes a limit or has a custom tag."""

    _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, self._values = self.parser.peek_event(), self._values + 1
        _check_size(self._values, self.depth, event)
        if (tag := getattr(event, "tag", None)) and not _STANDARD_TAG.fullmatch(tag):
            raise _yaml_error(f"there is no constructor for the tag {tag!r:.80}", event)
        return super().compose_node(parent, index)


class _Builder:
    """Turns nodes into values. An alias is built again at each use, and counts each time."""

    def __init__(self, text: str, kind_of: KindOf) -> None:
        self._text, self._kind_of = text, kind_of
        self._values = 0
        self._lines: dict[str, int] = {}  # the line of each setting so far

    def build(self, node: Node, key: str, depth: int) -> Any:
        self._visit(node, depth)
        if isinstance(node, SequenceNode):
            return [self.build(item, key, depth + 1) for item in node.value]
        if isinstance(node, ScalarNode):
            return self._scalar(node, key)
        mapping = {}
        for name, (key_node, value) in self._entries(node, depth).items():
            dotted = f"{key}.{name}" if key else name
            if value.value == "" and str(value.tag).endswith("null"):  # a blank has no position
                self._check_no_text_is_cut(key_node, dotted)
            mapping[name] = self.build(value, dotted, depth + 1)
            if first := self._lines.get(dotted):
                raise _yaml_error(f"{dotted!r} is set twice, here and on line {first}", key_node)
            if not isinstance(value, MappingNode):
                self._lines[dotted] = key_node.start_mark.line + 1
        return mapping

    def _visit(self, node: Node, depth: int) -> None:
        self._values += 1
        _check_size(self._values, depth, node)

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """Returns a mapping's entries by name. Its own override those that `<<` merges in."""
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._visit(key, depth + 1)
            if not isinstance(key, ScalarNode):
                raise _yaml_error("a setting's name must be text", key)
            if (name := setting_name(key.value)) in own:
                raise _yaml_error(f"{name!r} is set twice", key)
            own[name] = key, value
        if "<<" in own:
            _, merged = own.pop("<<")
            for other in merged.value if isinstance(merged, SequenceNode) else [merged]:
                self._visit(other, depth + 1)
                if not isinstance(other, MappingNode):
                    raise _yaml_error("<< merges only mappings", other)
                own = self._entries(other, depth + 1) | own
        return own

    def _check_no_text_is_cut(self, node: Node, key: str) -> None:
        """Refuses a comment after `node` that was meant as text, like GSM8K's marker ####."""
        if self._kind_of(key) is str and _HASHES.match(self._text, node.end_mark.index):
            raise _yaml_error(f"# starts a comment, so the value of {key} needs quotes", node)

    def _scalar(self, node: ScalarNode, key: str) -> Any:
        text, kind, tag = node.value, self._kind_of(key), str(node.tag).rpartition(":")[2]
        if node.style and tag == "str":  # quoted
            return text
        self._check_no_text_is_cut(node, key)
        before = self._text[max(node.start_mark.index - 2, 0) : node.start_mark.index]
        if re.fullmatch(r"\d,", before) and re.fullmatch(r"0\d\d", text):
            raise _yaml_error(f"a comma splits a number of {key}; write it without", node)
        if tag == "null":
            return None
        if kind is str or tag not in ("int", "float", "bool"):
            return text  # pydantic reads yes, no, on and off where the setting is a bool
        if len(text) > _MAX_DIGITS:
            raise _yaml_error(f"{key} is past the limit of {_MAX_DIGITS} digits", node)
        if kind is int and (doubt := ambiguous_count(text)):
            raise _yaml_error(f"{key} = {doubt}", node)
        for read in (int, lambda digits: int(digits, 0), float):  # base 0 takes 0x10, but not 010
            with contextlib.suppress(ValueError):
                return read(text.replace("_", ""))
        return {"true": True, "false": False}.get(text.lower(), text)
