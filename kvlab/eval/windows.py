"""Chooses the length of evaluation windows, and batches them."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np

from kvlab.inference.context import check_context
from kvlab.kernels_pallas.padding import power_of_two, round_up
from kvlab.model.decoder import Decoder

_TOKENS_PER_BATCH = 2048
_LONGEST_DEFAULT_CONTEXT = 1024


def default_context(model: Decoder) -> int:
    return min(model.config.position_limit, _LONGEST_DEFAULT_CONTEXT)


def check_window(model: Decoder, length: int, extrapolate: bool) -> None:
    """Refuses a length past the context that the model states, and notes one past its training."""
    check_context(model, length, extrapolate, "The text to score")
    if length > (trained := model.config.usable_context) and not extrapolate:
        logging.getLogger("kvlab").warning(
            "Scoring %s tokens at a time, past the model's context of %s in training. It states "
            "no limit, so this measures how well it extrapolates.",
            f"{length:,}",
            f"{trained:,}",
        )


def window_batches(
    windows: list[np.ndarray], context: int, batch_size: int | None, shards: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields padded batches of token windows, each with its rows' true lengths.

    Windows are bucketed by length into powers of two, so that few shapes are compiled.
    """

    def width(window: np.ndarray) -> int:
        return min(power_of_two(len(window), at_least=64), context)

    for size, group in itertools.groupby(sorted(windows, key=len), key=width):
        alike = list(group)
        batch = batch_size or shards * max(_TOKENS_PER_BATCH // size, 1)
        batch = round_up(min(batch, len(alike)), shards)
        for first in range(0, len(alike), batch):
            rows, lengths = np.zeros((batch, size), np.int32), np.zeros(batch, np.int32)
            for index, window in enumerate(alike[first : first + batch]):
                rows[index, : len(window)], lengths[index] = window, len(window)
            yield rows, lengths
