"""Chat templates. They come from checkpoints, so they run only in Jinja's sandbox."""

import contextlib
import contextvars
import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from kvlab.errors import KvlabError

Messages = Sequence[Mapping[str, Any]]
_NOW = contextvars.ContextVar[datetime.datetime | None]("now", default=None)


@contextlib.contextmanager
def dated(now: datetime.datetime) -> Iterator[None]:
    """Some templates put the date in every prompt."""
    token = _NOW.set(now)
    try:
        yield
    finally:
        _NOW.reset(token)


def render(template: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The conversation, up to where the assistant's next turn begins."""
    try:
        return _compiled(template).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            **special_tokens,
        )
    except Exception as error:  # a template can raise anything
        raise KvlabError(
            f"The model's chat template failed ({type(error).__name__}: {error}). Check the "
            "messages, or pass --raw to do without it."
        ) from error


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """With the helpers that transformers gives to templates."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: (_NOW.get() or datetime.datetime.now()).strftime(
        form
    )
    # {% generation %} only marks text for training, so a block that does nothing stands in.
    return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
