"""`perplexity`: how well a model predicts text, window by window."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kvlab.checkpoints.models import loaded
from kvlab.configs import io
from kvlab.configs.fields import check_count
from kvlab.data.sources import find_source
from kvlab.errors import KvlabError
from kvlab.eval.windows import cut_windows, default_context, window_batches
from kvlab.hosts import fetch
from kvlab.inference import budgeted
from kvlab.inference.budgeted import Kept
from kvlab.inference.prompts import read_prompts
from kvlab.model.decoder import Decoder
from kvlab.model.losses import token_losses
from kvlab.model.size import model_size
from kvlab.progress import progress_bar
from kvlab.retention import Policy
from kvlab.sharding import MeshLike, batch_shards, mesh_of

_DECODED_ROWS = 16


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    loss: float  # nats per token
    tokens: int  # that were scored
    context: int
    cache_bytes_per_token: int


def perplexity(
    model: Decoder | str | Path,
    data: str | Path,
    *,
    policy: Policy | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    batch_size: int | None = None,
    text_field: str = "text",
    split: str = "test",
    data_dir: str | Path | None = None,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> Perplexity:
    """Cuts each document into consecutive windows, and scores all but a window's first token.

    Args:
        data: A text or JSONL file, a folder, a glob or "tfds:NAME". A text file is one document.
        policy: Scores by decoding, so that each token sees only what the policy kept. A window's
            first token is its prompt.
        context: Tokens in a window. By default 1,024, or what the model is made for if less.
        max_tokens: Reads only this many tokens, from the start of the data.
        batch_size: Windows at a time, which changes only memory and speed.
        text_field: Of JSONL and TFDS records.
        split, data_dir: Of a TFDS dataset.
        mesh: Such as "fsdp=4". By default, wherever the model is.
    """
    for name, count in io.given({"context": context, "max_tokens": max_tokens}).items():
        check_count(name, count, least=2)
    check_count("batch_size", 1 if batch_size is None else batch_size)
    choices = {"text_field": text_field, "split": split, "tfds_dir": data_dir and str(data_dir)}
    documents = find_source(data, io.from_dict({"data": choices}).data).documents()
    model = loaded(model, mesh)
    context = context or default_context(model)
    model.check_length(context)
    budgeted.check_policy(model, policy, [1])
    windows = [x for x in cut_windows(model, documents, context, max_tokens) if len(x) > 1]
    if not windows:
        raise KvlabError(f"No document in {data} has two tokens, so none can be scored. Add text.")
    tokens, done = sum(len(window) - 1 for window in windows), 0
    shards = batch_shards(mesh_of(model))
    sums: list[float] = []
    with progress_bar("Scoring", tokens, progress) as show:
        for rows, lengths in window_batches(
            windows, context, batch_size or (_DECODED_ROWS if policy else None), shards
        ):
            model.check_inputs(rows)
            if policy is None:
                sums.extend(fetch(window_losses(model, rows, lengths)))
            else:
                first, kept, _ = read_prompts(model, list(rows[:, :1]), rows.shape[1], None, policy)
                sums.extend(fetch(decoded_losses(model, first, kept, rows, lengths, policy)))
            show(done := done + int(np.maximum(lengths - 1, 0).sum()))
    if not math.isfinite(loss := math.fsum(sums) / tokens):
        raise KvlabError("The loss is not finite. Check the weights, or try --dtype float32.")
    cache = model_size(model.config).cache_bytes_per_token
    return Perplexity(math.exp(loss), loss, tokens, context, cache)


@jax.jit
def window_losses(
    model: Decoder, rows: Int[Array, "batch time"], lengths: Int[Array, " batch"]
) -> Float[Array, " batch"]:
    real = jnp.arange(rows.shape[1]) < lengths[:, None]
    hidden = model.hidden_states(rows, real.astype(jnp.int32)).hidden
    return jnp.sum(token_losses(model, hidden[:, :-1], rows[:, 1:]), axis=1, where=real[:, 1:])


@functools.partial(jax.jit, static_argnums=5)
def decoded_losses(
    model: Decoder, logits: Array, kept: Kept, rows: Array, lengths: Array, policy: Policy
) -> Float[Array, " batch"]:
    """`logits` follow each row's first token, which `kept` holds."""

    def score(index: Array, carry: tuple[Array, Array, Kept]) -> tuple[Array, Array, Kept]:
        total, logits, kept = carry
        token = rows[:, index]
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], axis=1)[:, 0]
        total -= jnp.where(index < lengths, chosen, 0)
        return total, *budgeted.step(model, kept, token, index + 1 < lengths, policy)

    return jax.lax.fori_loop(1, lengths.max(), score, (jnp.zeros(len(rows)), logits, kept))[0]
