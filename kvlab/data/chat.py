"""Renders chat templates, in Jinja's sandbox because they come from untrusted checkpoints."""

import contextlib
import contextvars
import datetime
import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.meta
import jinja2.sandbox

from kvlab.errors import KvlabError, advice, unknown

Messages = Sequence[Mapping[str, Any]]
_SET_BY_KVLAB = {"messages", "add_generation_prompt"}
_STANDARD_VARIABLES = {*_SET_BY_KVLAB, "tools", "documents"}
_NOW = contextvars.ContextVar[datetime.datetime | None]("now", default=None)


@contextlib.contextmanager
def dated(now: datetime.datetime) -> Iterator[None]:
    """Fixes the date that chat templates see, since some put it in every prompt."""
    token = _NOW.set(now)
    try:
        yield
    finally:
        _NOW.reset(token)


def render(
    template: str, messages: Messages, variables: Mapping[str, Any], opens_turn: bool = True
) -> str:
    """Returns the conversation as text, with the start of the assistant's next turn if asked.

    `variables` are the special tokens and the template's own arguments.
    """
    with _running_template():
        return _compiled(template).render(
            {"tools": None, "documents": None, **variables},
            messages=messages,
            add_generation_prompt=opens_turn,
        )


@functools.lru_cache(maxsize=8)
def variables_read(template: str | None) -> frozenset[str]:
    """Returns the names that the template takes from its caller."""
    with _running_template():
        return frozenset(jinja2.meta.find_undeclared_variables(_parsed(template or "")))


def checked_arguments(template: str | None, arguments: Any) -> dict[str, Any]:
    """Refuses arguments that cannot be passed or stored, or that the template would ignore.

    A template with no options and no thinking only gets a warning, since no typo is possible.
    """
    try:
        checked = json.loads(json.dumps({**arguments}))
    except (TypeError, ValueError, RecursionError) as error:
        raise KvlabError(
            "chat_template_args must map names to JSON values, as in "
            f'{{"enable_thinking": False}}: {error}.'
        ) from error
    if reserved := checked.keys() & _SET_BY_KVLAB:
        raise KvlabError(f"kvlab sets the chat template's {min(reserved)!r} itself. Leave it out.")
    read = variables_read(template)
    if not (unused := sorted(checked.keys() - read)):
        return checked
    if options := {x for x in read - _STANDARD_VARIABLES if not x.endswith("_token")}:
        raise KvlabError(unknown("chat template argument", unused[0], options))
    if "think" in (template or ""):
        raise KvlabError(
            f"The model's chat template takes no arguments, and would ignore {unused[0]!r}. Leave "
            "it out."
        )
    cause = "The model's chat template takes none" if template else "There is no template"
    logging.getLogger("kvlab").warning(
        "The chat template argument %s has no effect. %s.", ", ".join(unused), cause
    )
    return checked


@contextlib.contextmanager
def _running_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything
        remedy = advice("check the messages", "pass --raw to do without it")
        raise KvlabError(
            f"The model's chat template failed ({type(error).__name__}: {error}). {remedy}"
        ) from error


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    return _sandbox().from_string(_parsed(template))


def _parsed(template: str) -> jinja2.nodes.Template:
    # {% generation %} only marks text for training, so a block that does nothing stands in.
    return _sandbox().parse(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template))


@functools.cache
def _sandbox() -> jinja2.Environment:
    """Returns a sandboxed Jinja environment with the helpers that transformers gives templates."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda x: (_NOW.get() or datetime.datetime.now()).strftime(x)
    return sandbox


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
