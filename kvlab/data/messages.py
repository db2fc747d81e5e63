"""Checks the messages and tools of a chat from a data set, and normalises them."""

import json
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from kvlab.errors import KvlabError
from kvlab.io.text_files import is_unicode

Message = dict[str, Any]
THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content")  # each is some template's name
_ROLES = {x: x for x in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# How other trainers' formats keep a turn out of the loss.
_UNTRAINED = {"train": False, "training": False, "loss": False, "masked": True}


def checked_tools(tools: Any) -> list[Any]:
    """Returns the tools' descriptions, without the null keys that Arrow adds to unify them."""
    found = [] if tools is None else from_json(tools)
    if isinstance(found, list):
        found = list(map(from_json, found))
    if not (isinstance(found, list) and all(isinstance(x, dict) for x in found)):
        raise KvlabError(f"tools must be a list of functions' descriptions, not {tools!r:.60}.")
    return without_nulls(found, keep=("default", "const"))  # where a JSON schema may mean null


def checked_messages(messages: Any, tools: list[Any]) -> list[Message]:
    """Returns messages whose `content` is text, and whose calls' arguments are mappings.

    Thinking is under `thinking`. Fields that are null or empty are left out.
    """
    if not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise KvlabError(
            'messages must be a list such as [{"role": "user", "content": "Hi"}], not '
            f"{messages!s:.100}."
        )
    checked = []
    for number, message in enumerate(messages, start=1):
        try:
            checked.append(_checked({k: v for k, v in message.items() if v is not None}, tools))
        except KvlabError as error:
            raise KvlabError(f"message {number} {error}") from None
    if not is_unicode(json.dumps([checked, tools], ensure_ascii=False, default=str)):
        raise KvlabError("the chat is not valid text. Correct or remove the row.")
    return checked


def from_json(value: Any) -> Any:
    """Parses a string that holds JSON, as in tables and OpenAI's format. Other values pass."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        return value


def without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    """Drops the keys whose value is null, at any depth, but for those in `keep`."""
    if isinstance(value, list):
        return [without_nulls(x, keep) for x in value]
    if isinstance(value, dict):
        return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return value


def function_of(call: Mapping[str, Any]) -> Any:
    """Returns the part of a tool or a call that has its name, which OpenAI's format nests."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    changed = {**function_of(call), **changes}
    return {**call, "function": changed} if call.get("function") else changed


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and isinstance(message.get("content"), str | None)


def _checked(message: Message, tools: list[Any]) -> Message:
    """Refuses a message that a template would write as nothing, or that the loss would misread.

    An unknown role is accepted, since some templates have their own, but a near miss is not.
    """
    role = message["role"]
    plain = unicodedata.normalize("NFKC", role).lower().strip(" .:")
    if (meant := _ROLES.get(plain, role)) != role:
        raise KvlabError(f"has the role {role!r}. Write it as {meant!r}.")
    if "function_call" in message:
        raise KvlabError("has a `function_call`. Write it as a list of `tool_calls`.")
    if role == "assistant":
        _check_weight(message)
    thoughts = [x for key in THINKING_FIELDS if (x := message.pop(key, ""))]
    if not all(isinstance(x, str) and x == thoughts[0] for x in thoughts):
        raise KvlabError(f"must have one text among {', '.join(THINKING_FIELDS)}. Correct it.")
    if thoughts and thoughts[0].strip():
        message["thinking"] = thoughts[0]
    if calls := from_json(message.pop("tool_calls", None)):
        if not isinstance(calls, list):
            raise KvlabError(f"must have a list as `tool_calls`, not {calls!r:.60}.")
        message["tool_calls"] = [_checked_call(call, tools) for call in calls]
    if role in _ROLES and not ("content" in message or calls):
        raise KvlabError("has no `content`. Put its text there, or remove it.")
    return {"role": role, "content": ""} | message


def _check_weight(message: Message) -> None:
    if message.get("weight", 1) not in (0, 1):
        raise KvlabError(f"has the weight {message['weight']!r:.20}. Write 0 or 1.")
    for key, untrained in _UNTRAINED.items():
        if message.get(key) == untrained and message.get("weight", 1):
            raise KvlabError(f'has `{key}`. To keep a turn out of the loss, write "weight": 0.')


def _checked_call(call: Any, tools: list[Any]) -> dict[str, Any]:
    function = function_of(call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise KvlabError(f"has a tool call without a `name`: {call!r:.60}. Add one.")
    given = function.get("arguments")
    if not isinstance(arguments := from_json(given), dict | None):
        raise KvlabError(f"has arguments that are no JSON object: {given!r:.60}. Correct them.")
    if arguments is None:
        if any(function.get(key) for key in ("args", "parameters", "input")):
            raise KvlabError("has a tool call without `arguments`. Give them under that name.")
        arguments = {}
    # JSON that was exported from Arrow has every tool's parameters in each call, as nulls.
    if (declared := _parameters(function["name"], tools)) is not None:
        arguments = {k: v for k, v in arguments.items() if v is not None or k in declared}
    return with_function(without_nulls(call), arguments=arguments)


def _parameters(name: str, tools: list[Any]) -> Collection[str] | None:
    """Returns the names of a tool's parameters, if its description has them as a JSON schema."""
    for tool in map(function_of, tools):
        match tool:
            case {"name": found, "parameters": {"properties": dict(names)}} if found == name:
                return names
    return None
