"""Scores batches of token windows: each one's loss, and its KL divergence from a reference."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from kvlab.data.corpus import Batch
from kvlab.inference.prompts import padded
from kvlab.inference.scoring import Reference, score_by_decoding, usage_of_full_cache
from kvlab.inference.usage import CacheUsage
from kvlab.model.cache import Cache
from kvlab.model.decoder import Decoder, head_of
from kvlab.model.losses import divergences, token_losses
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch

_DOCUMENTS_AT_ONCE = 16


class WindowScores(NamedTuple):
    """Each window's count of scored tokens, and its sums over them. Padding rows are left out."""

    tokens: list[int]
    loss: list[float]
    kl: list[float]  # 0 without a reference
    usage: CacheUsage


def reference_of(
    model: Decoder, rows: np.ndarray, lengths: np.ndarray, experts: ExpertCache | None = None
) -> Reference:
    """Returns the model's exact predictions, which can serve any number of `score_windows`."""
    hidden = (experts or _hidden_states)(model, rows, _real(rows, lengths)).hidden
    return Reference(head_of(model), hidden[:, :-1])


def score_windows(
    model: Decoder,
    rows: np.ndarray,
    lengths: np.ndarray,
    empty: Cache,
    experts: ExpertCache | None,
    reference: Reference | None,
    decode: bool = False,
    budgets: np.ndarray | None = None,
) -> WindowScores:
    """Scores all but each row's first token, by decoding if told to or the cache loses anything.

    A policy whose budget is a share needs `budgets`, from `budgets_by_length`.
    """
    if empty.policy is None and empty.dtype is None and not decode:
        real = _real(rows, lengths)
        hidden = (experts or _hidden_states)(model, rows, real).hidden
        losses, kl = _summed(model, hidden, rows, real, reference)
        usage = usage_of_full_cache(model, empty, int(lengths.max()) - 1, *rows.shape)
    else:
        prompts, own = list(rows[:, :1]), None if budgets is None else budgets[lengths]
        (scores, kl, _), usage = score_by_decoding(
            model, prompts, rows[:, 1:], lengths - 1, empty, experts, None, reference, own
        )
        losses = -scores.log_probability.sum(axis=1)
    tokens, loss, kl = (x[lengths > 0].tolist() for x in (lengths - 1, fetch(losses), fetch(kl)))
    return WindowScores(tokens, loss, kl, usage)


def mean_per_token(sums: Sequence[float], tokens: Sequence[int]) -> tuple[float, float | None]:
    """Returns the mean per token, and its standard error over windows, or None for one window.

    A window's tokens are not independent, so each window is one sample of a ratio estimator.
    """
    count, total = len(sums), sum(tokens)
    mean = math.fsum(sums) / total
    squares = math.fsum((x - mean * n) ** 2 for x, n in zip(sums, tokens, strict=True))
    return mean, math.sqrt(squares * count / (count - 1)) / total if count > 1 else None


def packed_loss(model: Decoder, batches: Iterable[Batch], empty: Cache) -> float:
    """Returns the loss on packed training rows, decoding each document from the `empty` cache."""
    documents = [
        (tokens[ids == index], targets[ids == index], scored[ids == index])
        for batch in batches
        for tokens, ids, targets, scored in zip(*batch, strict=True)
        for index in np.unique(ids[scored])
    ]
    documents.sort(key=lambda x: len(x[0]))
    size, sums = min(len(documents), _DOCUMENTS_AT_ONCE), []
    for first in range(0, len(documents), size):
        batch = documents[first : first + size]
        filled = batch + batch[:1] * (size - len(batch))  # so that one shape is compiled
        fed, real = padded([x for _, x, _ in filled], model.config.context)
        prompts, counts = [x[:1] for x, _, _ in filled], real.sum(axis=1, dtype=np.int32)
        (scores, _, _), _ = score_by_decoding(model, prompts, fed, counts, empty, None)
        found = zip(fetch(scores.log_probability), batch, strict=False)
        sums += [-row[: len(scored)][scored].sum() for row, (_, _, scored) in found]
    return math.fsum(sums) / sum(int(scored.sum()) for _, _, scored in documents)


def _real(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return (np.arange(rows.shape[1]) < lengths[:, None]).astype(np.int32)


_hidden_states = jax.jit(Decoder.hidden_states)


@jax.jit
def _summed(
    model: Decoder, hidden: Array, rows: Array, real: Array, reference: Reference | None
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Returns each window's summed negative log-likelihood and KL divergence."""
    hidden, scored = hidden[:, :-1], real[:, 1:] != 0
    losses = token_losses(model, hidden, rows[:, 1:])
    kl = divergences(model, hidden, reference.hidden, reference.head) if reference else 0 * losses
    return losses.sum(axis=1, where=scored), kl.sum(axis=1, where=scored)
