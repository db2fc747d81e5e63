"""Lays out a chat for training, so that each answer follows the prompt that it has in inference.

A template may write a turn differently once others follow it: it drops the thinking, or moves the
system text. The chat then becomes several sequences, and each answer is trained in one of them.

A template is a program, so we find where it puts a text by rendering a marker in that text's place.
"""

import datetime
import functools
import itertools
import json
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvlab.data import chat
from kvlab.data.messages import THINKING_FIELDS, Message, function_of, with_function
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError

# For templates that state the date, so that a run has the same tokens on any day.
_DATE = datetime.datetime(2026, 1, 1)
_MARK = "\U000f4b56"  # a private-use character, which no real text holds
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}
_THINKING = re.compile(r"\s*(<think>\s*)?(.*?)(\s*</think>\s*)(.*)", re.DOTALL)
_EMPTY_THINKING = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_PROMPTS_THINKING = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|.", re.DOTALL)


class ChatText(NamedTuple):
    """The text of one training sequence."""

    text: str
    answers: list[tuple[int, int]]  # where each starts and ends, the last one first


class _Parts(NamedTuple):
    """A message's text, split into <think>, the thinking, </think> and the remaining content."""

    opening: str
    thinking: str
    closing: str
    content: str | None


def transcripts(
    messages: list[Message], turns: list[int], variables: Mapping[str, Any], tokenizer: Tokenizer
) -> list[ChatText]:
    """Returns the fewest sequences that hold each of the assistant's `turns` after its prompt."""
    errors = []
    # Templates differ in the form of tool call that they take: DeepSeek's need JSON text, and null.
    for as_json, as_null in itertools.product([False, True], repeat=2):
        form = [_with_call_format(message, as_json, as_null) for message in messages]
        try:
            return _Layout(form, turns, variables, tokenizer).transcripts()
        except KvlabError as error:
            errors.append(error)
    raise errors[0]


def is_special(tokenizer: Tokenizer, token: int) -> bool:
    """Returns whether a token is EOS, or another of those that `decode` leaves out."""
    return token == tokenizer.eos_id or tokenizer.decode([token]) != tokenizer.token_text(token)


def _with_call_format(message: Message, as_json: bool, as_null: bool) -> Message:
    """Returns a message with its calls' arguments as JSON text, or null for empty content."""
    if not (calls := message.get("tool_calls")):
        return message
    if as_json:
        dump = functools.partial(json.dumps, ensure_ascii=False, default=str)
        calls = [with_function(x, arguments=dump(function_of(x)["arguments"])) for x in calls]
    return message | {
        "tool_calls": calls,
        "content": message["content"] or (None if as_null else ""),
    }


@dataclass
class _Layout:
    """Renders one chat with one template, and locates its answers in the text."""

    given: list[Message]
    turns: list[int]
    variables: Mapping[str, Any]
    tokenizer: Tokenizer

    def __post_init__(self) -> None:
        self.template = self.tokenizer.chat_template or ""
        self.has_think_tags = "think>" in self.template
        self.messages = [self._with_thinking_fields(x) for x in self.given]
        by_field = set(filter(self._writes_thinking_field, self.turns))
        if not by_field:
            self.messages = self.given
        # The template would drop these turns' thinking, so we insert it before the answer.
        self.inserted = set(self.turns) - by_field if self.has_think_tags else set()

    def transcripts(self) -> list[ChatText]:
        found, trailer = [ChatText(self._render(self.messages), [])], self._trailer()
        self._check_nothing_is_omitted()
        for turn in reversed(self.turns):
            prompt, written = self._prompt_and_answer(turn)
            answer = written.removesuffix(trailer).rstrip()
            # An earlier turn usually loses its empty pair of think tags, which is no loss.
            forms = answer, _EMPTY_THINKING.sub("", answer)
            for transcript, form in itertools.product(found, forms):
                if transcript.text.startswith(prompt + form):
                    transcript.answers.append((len(prompt), len(prompt + form)))
                    break
            else:
                found.append(ChatText(prompt + written, [(len(prompt), len(prompt + answer))]))
        return [x for x in reversed(found) if x.answers]

    def _render(self, messages: list[Message], opens_turn: bool = False) -> str:
        with chat.dated(_DATE):
            return chat.render(self.template, messages, self.variables, opens_turn)

    def _prompt(self, history: list[Message]) -> str:
        if not history:  # which templates do not expect
            return self._render([_MARKED_ANSWER]).partition(_MARK)[0]
        return self._render(history, opens_turn=True)

    def _parts(self, message: Message) -> _Parts:
        content = message["content"]
        if "thinking" in message:
            return _Parts("<think>\n", message["thinking"], "\n</think>\n\n", content)
        match = _THINKING.fullmatch(content) if "</think>" in (content or "") else None
        # The opening tag is missing where the prompt had it.
        if match and message["role"] == "assistant" and (match[1] or self.has_think_tags):
            return _Parts(match[1] or "<think>\n", match[2], match[3], match[4])
        return _Parts("", "", "", content)

    def _with_thinking_fields(self, message: Message) -> Message:
        parts = self._parts(message)
        fields = dict.fromkeys(THINKING_FIELDS, parts.thinking) if parts.thinking else {}
        return message | {"content": parts.content} | fields

    def _writes_thinking_field(self, turn: int) -> bool:
        if "thinking" not in (message := self.messages[turn]):
            return False
        marked = message | dict.fromkeys(THINKING_FIELDS, _MARK)
        return _MARK in self._render([*self.messages[:turn], marked])

    def _as_last_turn(self, turn: int) -> Message:
        """Returns an answer as the template gets it, without any thinking that is inserted."""
        if turn not in self.inserted:
            return self.messages[turn]
        message = {k: v for k, v in self.messages[turn].items() if k not in THINKING_FIELDS}
        return message | {"content": self._parts(self.messages[turn]).content}

    def _prompt_and_answer(self, turn: int) -> tuple[str, str]:
        """Returns a turn's prompt, and all that the template writes for it as the last turn."""
        history, message = self.messages[:turn], self._as_last_turn(turn)
        prompt, whole = self._prompt(history), self._render([*history, message])
        if whole.startswith(prompt):
            answer, opener = whole[len(prompt) :], ""
        else:
            opener, answer = self._split_at_divergence(history, message)
        for call in message.get("tool_calls", ()):
            arguments = function_of(call)["arguments"]
            if isinstance(arguments, dict) and arguments and repr(arguments) in answer:
                raise KvlabError(
                    "the chat template cannot write a call's arguments as JSON. Give rows with a "
                    "prompt and a completion as text."
                )
        opening, thinking, closing, _ = self._parts(self.messages[turn])
        if turn in self.inserted and closing:
            tags = _PROMPTS_THINKING.search(prompt)
            assert tags is not None
            is_open = tags[1] and not tags[2]
            prompt, opening = (prompt, "") if is_open else (prompt[: tags.start()], opening)
            return prompt, opening + thinking + closing + _EMPTY_THINKING.sub("", answer)
        return prompt.removesuffix(opener), answer

    def _split_at_divergence(self, history: list[Message], message: Message) -> tuple[str, str]:
        """Returns the end of the prompt that the finished turn lacks, and the turn's own text.

        Only what follows the last message is compared, since what precedes it may have moved.
        """
        marked = [*history[:-1], *(x | {"content": _MARK} for x in history[-1:])]
        prompt, whole = (
            _TAG_OR_CHARACTER.findall(text.rpartition(_MARK)[2])
            for text in (self._prompt(marked), self._render([*marked, message]))
        )
        shared = sum(itertools.takewhile(bool, map(operator.eq, prompt, whole)))
        return "".join(prompt[shared:]), "".join(whole[shared:])

    def _trailer(self) -> str:
        """Returns what the template writes after the token that ends the last turn."""
        probe = [*self.messages[: self.turns[0]], _MARKED_ANSWER]
        ending = self._render(probe).rpartition(_MARK)[2]
        tokens = self.tokenizer.encode(ending, add_special_tokens=False).tolist()
        if not (closers := [x for x in tokens if is_special(self.tokenizer, x)]):
            return ""
        closer = self.tokenizer.token_text(closers[0])
        eos = self.tokenizer.eos_id
        if eos is not None and eos in closers[1:]:  # it may end each turn, or only the chat
            between = self._render([*probe, _MARKED_ANSWER | {"role": "user"}]).split(_MARK)[1]
            closer = text if (text := self.tokenizer.token_text(eos)) in between else closer
        return ending.partition(closer)[2]

    def _check_nothing_is_omitted(self) -> None:
        """Refuses a chat of which some part would be in no prompt and no answer."""
        parts: dict[str, str] = {}

        def marked(number: int, message: Message, is_answer: bool) -> Message:
            def mark(text: str, name: str) -> str:
                parts[tag := f"{_MARK}{len(parts)}{_MARK}"] = f"message {number + 1}: {name}"
                return tag + text

            changes: Message = {}
            if calls := message.get("tool_calls"):
                names = [mark(function_of(x)["name"], "a tool call") for x in calls]
                changes["tool_calls"] = [
                    with_function(x, name=y) for x, y in zip(calls, names, strict=True)
                ]
            if is_answer or message["role"] != "assistant":
                if (message["content"] or "").strip():
                    changes["content"] = mark(message["content"], "its `content`")
                if is_answer and "thinking" in message:
                    changes |= dict.fromkeys(THINKING_FIELDS, mark("", "its thinking"))
            return message | changes

        history = [marked(n, x, False) for n, x in enumerate(self.messages[: self.turns[-1]])]
        texts = [self._prompt(history[:turn]) for turn in self.turns]
        for turn in self.turns:
            texts.append(
                self._render([*history[:turn], marked(turn, self._as_last_turn(turn), True)])
            )
        written = set(re.findall(rf"{_MARK}\d+{_MARK}", "".join(texts)))
        if omitted := [name for tag, name in parts.items() if tag not in written]:
            raise KvlabError(
                f"the chat template omits part of {omitted[0]}. Remove that, move it to where the "
                "template writes it, or give rows with a prompt and a completion as text."
            )
