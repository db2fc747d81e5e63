"""A Griffe extension that turns kvlab's short forms of documentation into full tables.

- An entry of `Args` may name several arguments, as in "top_k, top_p: ...".
- "As for `generate`." stands for that function's text, and "Others" for every argument not named.
- A field is described by the comment above it or beside it, or else by its base class's.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import griffe

AS_FOR = re.compile(r"As for `(?:kvlab\.)?(\w+)`(?: and `(\w+)`)?\.")
log = griffe.get_logger(__name__)


class Tables(griffe.Extension):
    def on_module_instance(self, *, mod: griffe.Module, **_: Any) -> None:
        # Otherwise Griffe parses shapes such as "batch #group slot" as Python.
        mod.set_member("annotations", griffe.Alias("annotations", "__future__.annotations"))

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        objects = list(_documented(pkg))
        # Every table is made before any docstring changes, since they quote each other.
        for owner, rows in [(x, _rows(x, pkg)) for x in objects]:
            if rows:
                sections = [x for x in _sections(owner) if x.kind.value != "parameters"]
                title = "Fields:" if _fields(owner) and not _written(owner) else None
                sections.insert(1, griffe.DocstringSectionParameters(rows, title))
                owner.docstring.parsed = sections

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if attr.parent.is_class and not attr.docstring and (text := _comment(attr)):
            attr.docstring = griffe.Docstring(text, parent=attr)


def _documented(parent: Any) -> Iterator[Any]:
    for member in parent.members.values():
        if not member.is_alias:
            if member.docstring and (member.is_class or member.is_function):
                yield member
            yield from _documented(member)


def _comment(field: griffe.Attribute) -> str:
    lines = field.module.lines
    found = [lines[field.endlineno - 1].partition("  # ")[2]]
    for line in reversed(lines[: field.lineno - 1]):
        if not line.lstrip().startswith("# "):
            break
        found.insert(0, line.lstrip().removeprefix("# "))
    text = " ".join(found).strip()
    return text and text[0].upper() + text[1:].removesuffix(".") + "."


def _sections(owner: Any) -> list[griffe.DocstringSection]:
    return griffe.parse_google(owner.docstring, warnings=False, returns_multiple_items=False)


def _written(owner: Any) -> dict[str, str]:
    """Returns the text of each name under a docstring's `Args`."""
    entries = (y for x in _sections(owner) if x.kind.value == "parameters" for y in x.value)
    return {name: x.description for x in entries for name in x.name.split(", ")}


def _fields(owner: Any) -> dict[str, griffe.DocstringParameter]:
    """Returns a row for each field of a dataclass, with those that it inherits first."""
    rows: dict[str, griffe.DocstringParameter] = {}
    for base in [*reversed(owner.mro()), owner] if owner.is_class and owner.decorators else ():
        for name, x in base.members.items():
            is_field = x.is_attribute and x.annotation and "instance-attribute" in x.labels
            if not is_field or name.startswith("_"):
                continue
            inherited = rows[name].description if name in rows else ""
            rows[name] = griffe.DocstringParameter(
                name,
                description=x.docstring.value if x.docstring else inherited,
                annotation=x.annotation,
                value=_default(x.value),
            )
            if "init=False" in str(x.value):
                del rows[name]
    return rows


def _default(value: Any) -> Any:
    """Returns the value behind a constant's name or a call of `dataclasses.field`."""
    if isinstance(value, griffe.ExprName) and value.name.isupper():
        with contextlib.suppress(KeyError):  # one that is unpacked, or from another package
            return value.parent.modules_collection[value.canonical_path].value
    if not (isinstance(value, griffe.ExprCall) and value.canonical_path == "dataclasses.field"):
        return value
    given = {x.name: x.value for x in value.arguments}
    return f"{given['default_factory']}()" if "default_factory" in given else given.get("default")


def _rows(owner: Any, package: griffe.Module) -> list[griffe.DocstringParameter]:
    written, rows = _written(owner), _fields(owner)
    if written and not rows:
        rows = {
            x.name: griffe.DocstringParameter(
                x.name, description="", annotation=x.annotation, value=_default(x.default)
            )
            for x in owner.parameters
            if x.name != "self"
        }
    for name in written.keys() - rows.keys() - {"Others"}:
        log.warning(f"The docstring of {owner.path} describes `{name}`, which it does not take.")
    for name, row in rows.items():
        text = written.get(name) or row.description or written.get("Others", "")
        if reference := AS_FOR.match(text):
            sources = (_rows(package[x].final_target, package) for x in reference.groups() if x)
            quoted = (y.description for x in sources for y in x if y.name == name)
            text = next(quoted, "") + text[reference.end() :]
        row.description = text
    return list(rows.values())
