"""Turns prompts into token ids, and pads them into batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvlab.data import chat, thinking
from kvlab.errors import KvlabError
from kvlab.io.text_files import is_unicode
from kvlab.kernels_pallas.padding import power_of_two, round_up
from kvlab.model.decoder import Decoder

Prompt = str | chat.Messages | Sequence[int] | np.ndarray


def encode(model: Decoder, prompt: Prompt, raw: bool, answer_prefix: str = "") -> np.ndarray:
    """Returns a prompt's validated token ids, whether it is text, chat messages or ids."""
    is_text = is_chat(prompt) or isinstance(prompt, str)
    tokens = tokenize(model, prompt, raw, answer_prefix) if is_text else prompt
    tokens = np.asarray(tokens)
    if tokens.ndim != 1:
        raise KvlabError("Give a list of prompts, each of which is text or a list of token ids.")
    if not tokens.size:
        raise KvlabError("A prompt is empty. Give at least one token to continue from.")
    model.check_inputs(tokens[None])
    return tokens


def tokenize(model: Decoder, prompt: Any, raw: bool, answer_prefix: str = "") -> np.ndarray:
    """Tokenises text or messages. With a chat template, plain text becomes a user's turn.

    If the text ends in `answer_prefix`, that ending moves to the start of the assistant's answer.
    """
    tokenizer = model.require_tokenizer()
    template = None if raw else tokenizer.chat_template
    if template and prompt:
        prompt = prompt.removesuffix(f"\n{answer_prefix}") if answer_prefix else prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = chat.render(template, messages, tokenizer.template_variables)
        prompt += answer_prefix and thinking.answer_opening(tokenizer) + answer_prefix
    if not isinstance(prompt, str):
        raise KvlabError("Messages need a chat template, and none is in use. Give plain text.")
    # A template adds its own special tokens.
    return tokenizer.encode(checked_text(prompt), add_special_tokens=not template)


def checked_text(text: str) -> str:
    if not is_unicode(text):
        raise KvlabError(f"The prompt {text!r:.60} is not valid Unicode. Give it as UTF-8.")
    return text


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)


def bucket(length: int) -> int:
    """Rounds a length up to one of a few sizes, to limit recompilation.

    Above 128 tokens, the padding adds less than a quarter.
    """
    size = power_of_two(length, at_least=32)
    return size if size <= 128 else round_up(length, size // 8)


def padded(rows: Sequence[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Right-pads the rows to `width`, and returns them with a mask of the real tokens."""
    real = np.arange(width) < np.array([len(row) for row in rows])[:, None]
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = np.concatenate(rows)
    return tokens, real
