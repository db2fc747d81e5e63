"""Prompts as token ids, read into a cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from kvlab.data import chat
from kvlab.errors import KvlabError
from kvlab.files import is_unicode
from kvlab.inference.steps import Step, compiled_extend
from kvlab.kernels_pallas.tiles import power_of_two, round_up
from kvlab.model.decoder import Cache, Decoder

Prompt = str | chat.Messages | Sequence[int] | np.ndarray


def encode(model: Decoder, prompt: Prompt, raw: bool) -> np.ndarray:
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)
    tokens = _tokenize(model, prompt, raw) if is_chat or isinstance(prompt, str) else prompt
    tokens = np.asarray(tokens)
    if tokens.ndim != 1:
        raise KvlabError("Give a list of prompts, each of which is text or a list of token ids.")
    if not tokens.size:
        raise KvlabError("A prompt is empty. Give at least one token to continue from.")
    model.check_inputs(tokens[None])
    return tokens


def _tokenize(model: Decoder, prompt: Any, raw: bool) -> np.ndarray:
    """Text is a user's turn if the model has a chat template."""
    tokenizer = model.require_tokenizer()
    template = None if raw else tokenizer.chat_template
    if template and prompt:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = chat.render(template, messages, dict(tokenizer.special_tokens))
    if not isinstance(prompt, str):
        raise KvlabError("Messages need a chat template, and none is in use. Give plain text.")
    if not is_unicode(prompt):
        raise KvlabError(f"The prompt {prompt!r:.60} is not valid Unicode. Give it as UTF-8.")
    return tokenizer.encode(prompt, add_special_tokens=not template)  # a template adds its own


def bucket(length: int) -> int:
    """One of few lengths, so that compiling is bounded. Past 128 it adds under a quarter."""
    size = power_of_two(length, at_least=32)
    return size if size <= 128 else round_up(length, size // 8)


def read_prompts(
    model: Decoder, prompts: Sequence[np.ndarray], cache: Cache, chunk: int | None
) -> Step:
    """Prefills an empty cache, `chunk` tokens at a time or else all at once."""
    lengths = np.array([len(prompt) for prompt in prompts])
    size = min(chunk or bucket(int(lengths.max())), bucket(int(lengths.max())))
    real = np.arange(round_up(int(lengths.max()), size)) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = np.concatenate(prompts)
    ids = real.astype(np.int32)
    logits, cache = compiled_extend(model, cache, tokens[:, :size], ids[:, :size], True)
    for start in range(size, real.shape[1], size):
        piece = np.s_[:, start : start + size]
        latest, cache = compiled_extend(model, cache, tokens[piece], ids[piece], False)
        logits = jnp.where(real[:, start, None], latest, logits)
    return logits, cache
