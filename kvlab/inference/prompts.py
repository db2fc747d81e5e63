"""Tokenises prompts, and prefills them into a KV cache."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.data import chat
from kvlab.errors import KvlabError, advice
from kvlab.inference import budgeted
from kvlab.inference.budgeted import BudgetedCache, Forward
from kvlab.io.text_files import is_unicode
from kvlab.kernels_pallas.padding import power_of_two, round_up
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, require_memory
from kvlab.parallel.mesh import mesh_of
from kvlab.retention import Policy

Prompt = str | chat.Messages | Sequence[int] | np.ndarray


def encode(model: Decoder, prompt: Prompt, raw: bool, answer_prefix: str = "") -> np.ndarray:
    """Returns a prompt's validated token ids, whether it is text, chat messages or ids."""
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)
    is_text = is_chat or isinstance(prompt, str)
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

    If the text ends in `answer_prefix`, that ending moves to the start of the assistant's turn.
    """
    tokenizer = model.require_tokenizer()
    template = None if raw else tokenizer.chat_template
    if template and prompt:
        prompt = prompt.removesuffix(f"\n{answer_prefix}") if answer_prefix else prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = chat.render(template, messages, tokenizer.template_variables) + answer_prefix
    if not isinstance(prompt, str):
        raise KvlabError("Messages need a chat template, and none is in use. Give plain text.")
    if not is_unicode(prompt):
        raise KvlabError(f"The prompt {prompt!r:.60} is not valid Unicode. Give it as UTF-8.")
    return tokenizer.encode(prompt, add_special_tokens=not template)  # a template adds its own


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


class Prefilled(NamedTuple):
    logits: Float[Array, "batch vocab"]
    kept: BudgetedCache
    peak_bytes: int  # of the KV cache during prefill


def read_prompts(
    model: Decoder,
    prompts: Sequence[np.ndarray],
    room: int,
    chunk: int | None,
    policy: Policy | None,
    forward: Forward | None = None,
) -> Prefilled:
    """Prefills the prompts into a new KV cache with capacity for `room` more tokens.

    Prefill takes `chunk` tokens at a time, or else all at once. Expert offloading passes its own
    `forward`, which runs the layers one by one from the host.
    """
    read: Any = functools.partial(budgeted.read_with, forward) if forward else budgeted.read
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    longest = bucket(int(lengths.max()))
    size, capacity = min(chunk or longest, longest), longest + room
    reading = capacity
    if policy is not None:
        capacity = min(capacity, policy.limits(longest)[0])
        reading = max(capacity, min(capacity + size, longest))
    tokens, real = padded(prompts, round_up(int(lengths.max()), size))
    parts = {"weights": model, "cache": Decoder.init_cache.eval_shape(model, len(prompts), reading)}
    remedy = advice(
        "lower --batch-size",
        "lower --max-new-tokens",
        "use a --policy with --prefill-chunk",
        "use shorter prompts",
    )
    require_memory("Decoding", {x: bytes_of(y) for x, y in parts.items()}, mesh_of(model), remedy)
    memory = policy.begin(model, len(prompts)) if policy else None
    kept = budgeted.begin(model, memory, lengths, policy, reading)
    peak_bytes = kept.cache.nbytes
    logits, kept = read(model, kept, tokens[:, :size], real[:, :size], policy, True)
    for start in range(size, real.shape[1], size):
        piece = np.s_[:, start : start + size]
        latest, kept = read(model, kept, tokens[piece], real[piece], policy, False)
        logits = jnp.where(real[:, start, None], latest, logits)
    return Prefilled(
        logits, kept if reading == capacity else budgeted.shrink(kept, capacity), peak_bytes
    )
