"""Tokenises text that follows what a cache holds: a question on a document, or the next turn."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from kvlab.data import chat, thinking
from kvlab.data.tokenizers import Tokenizer
from kvlab.errors import KvlabError
from kvlab.inference.prompts import Prompt, checked_text, encode, is_chat
from kvlab.inference.text import Output, marked_text
from kvlab.model.decoder import Decoder

_MARK = "\u2063kvlab\u2063"  # stands in a message, to show where the template puts it
NO_HISTORY = "This cache has been through jax.jit or a tree map, which drops its list of tokens."
_NO_MESSAGES = "A document and its questions must be text or token ids, not messages."
_LEAD_CHARACTERS = 64
_LEAD_TOKENS = 16


def encode_document(
    model: Decoder, document: Any, questions: Sequence[Prompt], raw: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """With a chat template, the document opens the user's turn and each question ends it."""
    if any(map(is_chat, (document, *questions))):
        raise KvlabError(_NO_MESSAGES)
    all_text = all(isinstance(x, str) for x in (document, *questions))
    if raw or not all_text or not model.require_tokenizer().chat_template:
        tokens = encode(model, document, True)
        return tokens, [_directly_after(model, tokens, x) for x in questions]
    tokenizer = model.require_tokenizer()
    if not document:
        raise KvlabError("The document is empty. Give some text, or leave it out.")
    opening = _opening(tokenizer, document)
    tokens = encode(model, tokenizer.encode(checked_text(opening), add_special_tokens=False), True)
    return tokens, [_ending(model, opening, x) for x in questions]


def with_question(
    model: Decoder, history: np.ndarray, document: str | None, question: Prompt, raw: bool
) -> np.ndarray:
    """Returns the tokens of a document that has been read, followed by a question on it.

    `document` is its text if it opens a turn of the chat template, and otherwise None.
    """
    if is_chat(question):
        raise KvlabError(_NO_MESSAGES)
    if document is None:
        return np.append(history, _directly_after(model, history, question))
    if raw or not (isinstance(question, str) and model.require_tokenizer().chat_template):
        raise KvlabError(
            "This cache's document opens a turn of the chat template, which only a text in that "
            "template can end. For token ids or raw text, read the document with --raw."
        )
    opening = _opening(model.require_tokenizer(), document)
    return np.append(history, _ending(model, opening, question))


def _opening(tokenizer: Tokenizer, document: str) -> str:
    return _around_mark(tokenizer, [_user(document + _MARK)])[0]


def _ending(model: Decoder, opening: str, question: Any) -> np.ndarray:
    tokenizer = model.require_tokenizer()
    ending = _around_mark(tokenizer, [_user(f"x{_MARK}{question}")])[1]
    return encode(model, _continuation(tokenizer, opening, ending), True)


def messages_of(
    model: Decoder, prompt: Prompt, raw: bool, document: Any = None
) -> list[Any] | None:
    """Returns a prompt as chat messages, or None if it does not go through the chat template."""
    is_text = (isinstance(prompt, str) or is_chat(prompt)) and isinstance(document, str | None)
    if raw or not (is_text and len(prompt) and model.require_tokenizer().chat_template):
        return None
    return [_user((document or "") + prompt)] if isinstance(prompt, str) else deepcopy([*prompt])


def reply_message(model: Decoder, output: Output) -> dict[str, str]:
    """Returns a reply as the assistant's message. The template decides whether its thinking stays.

    A template with channels writes their marks itself, and shows only an earlier turn's final one.
    """
    text = marked_text(model, output.tokens, output.text)
    has_channels = thinking.answer_opening(model.require_tokenizer())
    return {"role": "assistant", "content": thinking.final_answer(text) if has_channels else text}


def with_turn(model: Decoder, history: np.ndarray, prompt: Prompt, raw: bool) -> np.ndarray:
    """Returns the tokens of a history whose messages are not known, followed by a turn."""
    if messages_of(model, prompt, raw) and history[-1] in model.stop_tokens:
        # gpt-oss stops with <|return|>, and its template closes an earlier turn with <|end|>.
        closed = encode_turn(model, history[:-1], prompt, raw)
        if history[-1] not in closed[:2]:
            return np.append(history[:-1], closed)
    return np.append(history, encode_turn(model, history, prompt, raw))


def encode_turn(
    model: Decoder, history: np.ndarray | None, prompt: Prompt, raw: bool
) -> np.ndarray:
    """With a chat template, closes the assistant's turn and adds the user's.

    `history` is the tokens that the cache has read, or None if they are not known.
    """
    if not (messages := messages_of(model, prompt, raw)):
        return _directly_after(model, np.zeros(0, int) if history is None else history, prompt)
    if history is None:
        raise KvlabError(f"{NO_HISTORY} A chat turn needs them: pass token ids, or raw=True.")
    tokenizer = model.require_tokenizer()
    earlier = [_user("x"), {"role": "assistant", "content": _MARK}]
    text = _around_mark(tokenizer, [*earlier, *messages])[1]
    last = "".join(map(tokenizer.token_text, history[-1:].tolist()))
    if history[-1:].tolist() and history[-1] in model.stop_tokens and last:
        # The model has closed its turn itself. A template may put a space before that token.
        before, found, after = text.partition(last)
        text = after if found and not before.strip() else text
    return encode(model, _continuation(tokenizer, last, text), True)


def _directly_after(model: Decoder, history: np.ndarray, prompt: Prompt) -> np.ndarray:
    if not isinstance(prompt, str):
        return encode(model, prompt, True)
    tokenizer = model.require_tokenizer()
    before = "".join(map(tokenizer.token_text, history[-_LEAD_TOKENS:].tolist()))
    return encode(model, _continuation(tokenizer, before, prompt), True)


def _continuation(tokenizer: Tokenizer, before: str, text: str) -> np.ndarray:
    """Tokenises it in its place, since some tokenizers add a space at the start of a text."""
    for lead in (before[-_LEAD_CHARACTERS:], "\n", ""):  # a lead must not merge with the text
        start, both = (
            tokenizer.encode(x, add_special_tokens=False) for x in (lead, lead + checked_text(text))
        )
        if np.array_equal(both[: len(start)], start):
            break
    return both[len(start) :]


def _around_mark(tokenizer: Tokenizer, messages: list[Any]) -> tuple[str, str]:
    assert tokenizer.chat_template is not None
    parts = chat.render(tokenizer.chat_template, messages, tokenizer.template_variables).split(
        _MARK
    )
    if len(parts) != 2:
        raise KvlabError(
            "This chat template does not write each message once, so a cache cannot be continued "
            "with it. Pass token ids, or raw=True."
        )
    return parts[0], parts[1]


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
