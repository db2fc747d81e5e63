"""Reads `messages` and `prompt`/`completion` records, and marks the tokens of their answers."""

import contextlib
import datetime
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kvlab.data import chat
from kvlab.data.encoding import common_prefix
from kvlab.data.sources import Source
from kvlab.data.tokenizers import Tokenizer, ends_with
from kvlab.errors import KvlabError
from kvlab.io.records import field_name, holds_records, is_repeated, read_rows
from kvlab.io.text_files import is_unicode

_FIELDS = ("messages", "prompt", "completion", "tools")
_ROLES = {x: x for x in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# For templates that state the date, so that a run has the same tokens on any day.
_DATE = datetime.datetime(2026, 1, 1)
_MARK = "\U000f4b56"  # of private use. It shows where a template puts the end of an answer.


class Example(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # true for the tokens of answers, and for those that end their turns


def holds_dialogues(source: Source) -> bool:
    """Returns whether the first record is a chat or a completion, and has no text field."""
    if source.text_field is None or not holds_records(source.files[0]):
        return False
    text = field_name(source.text_field)
    with contextlib.suppress(KvlabError):  # the reader of text reports it
        for _, row in read_rows(source.files[0], [text, *_FIELDS]):
            return text not in row and ("messages" in row or {"prompt", "completion"} <= row.keys())
    return False


def read_examples(source: Source, tokenizer: Tokenizer) -> Iterator[Example]:
    for path in source.files:
        if not holds_records(path):
            raise KvlabError(f"{path} is text among files of chats. Give it as its own --data.")
        for place, row in read_rows(path, _FIELDS):
            try:
                yield encode_example(row, tokenizer)
            except KvlabError as error:
                raise KvlabError(f"{path}, {place}: {error}") from None


def encode_example(row: Mapping[str, Any], tokenizer: Tokenizer) -> Example:
    if repeated := [name for name in _FIELDS if is_repeated(row, name)]:
        raise KvlabError(f"two fields are named {repeated[0]!r}. Rename one.")
    messages, prompt, completion, tools = map(row.get, _FIELDS)
    if not isinstance(tools, list | None):
        raise KvlabError(f"tools must be a list of functions' descriptions, not {tools!r:.60}.")
    if messages is not None:
        return _chat(_checked(messages), 0, tools, tokenizer)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _chat(_checked(prompt + completion), len(prompt), tools, tokenizer)
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        raise KvlabError(
            "expected `messages`, or a `prompt` and a `completion` that are both text or both "
            f"lists of messages, but found {dict(row)!s:.200}."
        )
    if not (completion.strip() and is_unicode(prompt + completion)):
        raise KvlabError("the completion is blank or not valid text. Correct or remove the row.")
    tokens = _closed(tokenizer.encode(prompt + completion), tokenizer)
    return Example(
        tokens, np.arange(len(tokens)) >= common_prefix(tokenizer.encode(prompt), tokens)
    )


def _checked(messages: Any) -> list[dict[str, Any]]:
    """Returns the messages without null fields, which Parquet adds for those that others have."""
    if isinstance(messages, list) and all(isinstance(x, dict) for x in messages):
        found = [{"content": ""} | {k: v for k, v in x.items() if v is not None} for x in messages]
        texts = [x.get(key) for x in found for key in ("role", "content")]
        if all(isinstance(x, str) and is_unicode(x) for x in texts):
            for number, message in enumerate(messages, start=1):
                _check_message(number, message)
            return found
    raise KvlabError(
        'messages must be a list such as [{"role": "user", "content": "Hi"}], not '
        f"{messages!s:.100}."
    )


def _check_message(number: int, message: Mapping[str, Any]) -> None:
    """Refuses a message that a template would write as nothing, or that the loss would skip.

    Roles that are unlike the usual ones pass, since some templates have their own.
    """
    role = message["role"]
    plain = unicodedata.normalize("NFKC", role).lower().strip(" .:")
    if (meant := _ROLES.get(plain, role)) != role:
        raise KvlabError(f"message {number} has the role {role!r}. Write it as {meant!r}.")
    is_empty = message.get("content") is None and not message.get("tool_calls")
    if is_empty and role in _ROLES:
        raise KvlabError(f"message {number} has no `content`. Put its text there, or remove it.")


def _chat(messages: list[dict[str, Any]], first: int, tools: Any, tokenizer: Tokenizer) -> Example:
    """Renders a chat, and marks the assistant's turns from message number `first` on."""
    if (template := tokenizer.chat_template) is None:
        raise KvlabError(
            "the tokenizer has no chat template to lay out messages with. Use an instruction-tuned "
            "model's --tokenizer, or rows with a prompt and a completion as text."
        )
    turns = [n for n in range(first, len(messages)) if _is_answer(messages[n])]
    if not turns:
        raise KvlabError("this chat has no answer from the assistant. Add one, or remove the row.")

    def render(messages: chat.Messages, opens_turn: bool = False) -> str:
        variables = {**tokenizer.template_variables, **({"tools": tools} if tools else {})}
        with chat.dated(_DATE):
            return chat.render(template, messages, variables, opens_turn)

    def render_with(turn: int, changes: Mapping[str, Any]) -> str:
        changed = {key: x for key, x in (messages[turn] | dict(changes)).items() if x is not None}
        return render([*messages[:turn], changed, *messages[turn + 1 :]])

    def encode(text: str) -> np.ndarray:
        return tokenizer.encode(text, add_special_tokens=False)

    tokens = encode(text := render(messages))
    trained = np.zeros(len(tokens), bool)
    for turn in turns:
        content, calls_tools = messages[turn]["content"], bool(messages[turn].get("tool_calls"))
        body = content.rstrip()  # templates may trim the rest
        prompt = render(messages[:turn], opens_turn=True) if turn else _MARK
        start = len(prompt) if text.startswith(prompt) else -1
        if calls_tools:  # the answer is all that the template writes for the turn
            through = render(messages[: turn + 1])
            is_shown = text.startswith(through) and render_with(turn, {"tool_calls": None}) != text
            end = len(through.rstrip()) if is_shown else -1
        else:
            end = render_with(turn, {"content": body + _MARK + content[len(body) :]}).find(_MARK)
            start = start if start >= 0 else text.rfind(body.strip(), 0, max(end, 0))
        if not 0 <= start <= end:
            raise KvlabError(
                f"the chat template rewrites or omits part of message {turn + 1}, so its answer "
                "cannot be found. Give rows with a prompt and a completion as text instead."
            )
        answered = encode(text[:end])
        after = common_prefix(answered, tokens) - calls_tools
        closer = _end_of_turn(tokens, after, tokenizer)
        stop = len(answered) if closer is None else closer + 1
        trained[common_prefix(encode(text[:start]), tokens) : stop] = True
    if closer is None and turns[-1] == len(messages) - 1:  # the model must still learn to stop
        tokens = _closed(tokens, tokenizer)
        trained = np.append(trained[:stop], np.ones(len(tokens) - stop, bool))
    return Example(tokens, trained)


def _is_answer(message: Mapping[str, Any]) -> bool:
    says = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says)


def _end_of_turn(tokens: np.ndarray, start: int, tokenizer: Tokenizer) -> int | None:
    """Returns the index of the special token that follows an answer's text, if one does."""
    for index, token in enumerate(tokens[start:].tolist(), start):
        text = tokenizer.decode([token])  # which leaves special tokens out
        if token == tokenizer.eos_id or text != tokenizer.token_text(token):
            return index
        if index > start and text.strip():  # the first may end the answer
            break
    return None


def _closed(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    eos = tokenizer.eos_id
    return tokens if eos is None or ends_with(tokenizer, tokens, eos) else np.append(tokens, eos)
