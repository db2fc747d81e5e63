"""Reads `messages` and `prompt`/`completion` records, and marks the tokens of their answers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kvlab.data import chat
from kvlab.data.chat_layout import ChatText, is_special, transcripts
from kvlab.data.messages import Message, checked_messages, checked_tools, from_json, without_nulls
from kvlab.data.sources import Source
from kvlab.data.tokenizers import Tokenizer, common_prefix, ends_with
from kvlab.errors import KvlabError
from kvlab.io.records import field_name, holds_records, is_repeated, read_rows
from kvlab.io.text_files import is_unicode

_FIELDS = ("messages", "prompt", "completion", "tools")


class MaskedTokens(NamedTuple):
    """One training sequence with its loss mask."""

    tokens: np.ndarray
    trained: np.ndarray  # true for the tokens of answers, and for those that end their turns


def holds_dialogues(source: Source) -> bool:
    """Returns whether the first record is a chat or a completion, and has no text field."""
    if source.text_field is None or not holds_records(source.files[0]):
        return False
    text = field_name(source.text_field)
    with contextlib.suppress(KvlabError):  # the reader of text reports it
        for _, row in read_rows(source.files[0], [text, *_FIELDS], source.encoding):
            return text not in row and ("messages" in row or {"prompt", "completion"} <= row.keys())
    return False


def read_examples(source: Source, tokenizer: Tokenizer) -> Iterator[list[MaskedTokens]]:
    """Yields the training sequences of each record. A chat may need several: see chat_layout."""
    for path in source.files:
        if not holds_records(path):
            raise KvlabError(f"{path} is text among files of chats. Give it as its own --data.")
        # Parquet gives each object the keys of all the others in its column, as nulls.
        is_parquet = path.suffix.lower() == ".parquet"
        for place, row in read_rows(path, _FIELDS, source.encoding):
            try:
                yield encode_record(without_nulls(row) if is_parquet else row, tokenizer)
            except KvlabError as error:
                raise KvlabError(f"{path}, {place}: {error}") from None


def encode_record(row: Mapping[str, Any], tokenizer: Tokenizer) -> list[MaskedTokens]:
    if repeated := [name for name in _FIELDS if is_repeated(row, name)]:
        raise KvlabError(f"two fields are named {repeated[0]!r}. Rename one.")
    messages, prompt, completion, _ = map(row.get, _FIELDS)
    if messages is not None:
        return _chat(from_json(messages), 0, row, tokenizer)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _chat(prompt + completion, len(prompt), row, tokenizer)
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        raise KvlabError(
            "expected `messages`, or a `prompt` and a `completion` that are both text or both "
            f"lists of messages, but found {dict(row)!s:.200}."
        )
    if not (completion.strip() and is_unicode(prompt + completion)):
        raise KvlabError("the completion is blank or not valid text. Correct or remove the row.")
    tokens = _with_eos(tokenizer.encode(prompt + completion), tokenizer)
    trained = np.arange(len(tokens)) >= common_prefix(tokenizer.encode(prompt), tokens)
    return [MaskedTokens(tokens, trained)]


def _chat(
    given: Any, first: int, row: Mapping[str, Any], tokenizer: Tokenizer
) -> list[MaskedTokens]:
    """Renders a chat, and marks the assistant's turns from message number `first` on."""
    tools = checked_tools(row.get("tools") or None)
    messages = checked_messages(given, tools)
    if (template := tokenizer.chat_template) is None:
        raise KvlabError(
            "the tokenizer has no chat template to lay out messages with. Use an instruction-tuned "
            "model's --tokenizer, or rows with a prompt and a completion as text."
        )
    if (system := row.get("system")) and not any(x["content"] == system for x in messages[:1]):
        raise KvlabError("`system` is beside the messages. Make it the first message instead.")
    if not (turns := [n for n in range(first, len(messages)) if _is_answer(messages[n])]):
        raise KvlabError(
            "this chat has no answer from the assistant to train on. Add one, or remove the row."
        )
    variables = {**tokenizer.template_variables, **({"tools": tools} if tools else {})}
    if arguments := from_json(row.get("chat_template_kwargs")):
        variables |= chat.checked_arguments(template, arguments)
    found = transcripts(messages, turns, variables, tokenizer)
    if tools and "tools" not in chat.variables_read(template):
        raise KvlabError(
            "the chat template omits `tools`. Remove them, and describe them in a system message."
        )
    return [_masked_tokens(x, tokenizer) for x in found]


def _is_answer(message: Message) -> bool:
    says = message["content"].strip() or "tool_calls" in message or "thinking" in message
    return message["role"] == "assistant" and bool(says and message.get("weight", 1))


def _masked_tokens(transcript: ChatText, tokenizer: Tokenizer) -> MaskedTokens:
    text, answers = transcript
    tokens = tokenizer.encode(text, add_special_tokens=False)
    trained = np.zeros(len(tokens), bool)
    for start, end in answers:
        before, through = (
            tokenizer.encode(text[:x], add_special_tokens=False) for x in (start, end)
        )
        closer = _end_of_turn(tokens, common_prefix(through, tokens) - 1, tokenizer)
        stop = len(through) if closer is None else closer + 1
        if closer is None and not text[end:].strip():  # the model must still learn to stop
            stop = len(tokens := _with_eos(tokens, tokenizer))
            trained = np.zeros(stop, bool)
        trained[common_prefix(before, tokens) : stop] = True
    return MaskedTokens(tokens, trained)


def _end_of_turn(tokens: np.ndarray, last: int, tokenizer: Tokenizer) -> int | None:
    """Returns the index of the special token that ends an answer, at or just after `last`."""
    for index, token in enumerate(tokens[last:].tolist(), last):
        if is_special(tokenizer, token):
            return index
        if index > last and tokenizer.token_text(token).strip():
            break
    return None


def _with_eos(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    eos = tokenizer.eos_id
    return tokens if eos is None or ends_with(tokenizer, tokens, eos) else np.append(tokens, eos)
