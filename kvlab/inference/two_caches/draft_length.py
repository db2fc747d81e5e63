"""Decides how many tokens to draft, from the share of drafts kept and a model of a round's time.

The model counts bytes and operations and reads no clock, so that all hosts decide alike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvlab.kernels_pallas.target import target_platform
from kvlab.model.block import count_params
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of


class Machine(NamedTuple):
    """The costs of a kind of device, in the time that it takes to read a byte of its memory."""

    operation: float
    host_byte: float  # copied from the host
    chosen_byte: float  # gathered into the small cache
    logit: float  # of a check, which stores it and rates the slots by it


_CPU = Machine(operation=1 / 2, host_byte=10, chosen_byte=50, logit=150)  # fitted to two cores
_ACCELERATOR = Machine(operation=1 / 150, host_byte=50, chosen_byte=16, logit=12)  # estimated
_PRIOR_SHARE, _PRIOR_DRAFTS = 0.9, 4
_FORGETTING = 0.985  # per token, so that drafting is tried again after a stretch without it
_MARGIN = 1.05  # by which drafting must be expected to win


@dataclass
class DraftLength:
    model: Decoder
    spec: CacheSpec
    kept: float = 0  # drafts, with older ones counting less
    checked: float = 0  # up to and including each round's first wrong one

    def __post_init__(self) -> None:
        self._weight_bytes, self._params = bytes_of(self.model), count_params(self.model)

    def observe(self, kept: int, checked: int, tokens: float) -> None:
        """Adds a round's counts over all rows. `tokens` is what a row gained on average."""
        self.kept = _FORGETTING**tokens * self.kept + kept
        self.checked = _FORGETTING**tokens * self.checked + checked

    def best(self, most: int, lengths: np.ndarray, budgets: np.ndarray, on_host: bool) -> int:
        """Returns the number of drafts, up to `most`, with the most tokens in a given time."""
        machine = _CPU if target_platform() == "cpu" else _ACCELERATOR
        assert self.spec.small is not None
        small = np.minimum(lengths, budgets)
        small_bytes = len(small) * self.spec.small.row_bytes(int(small.mean()))
        full_bytes = self.spec.whole_bytes(int(lengths.sum())) * (
            machine.host_byte if on_host else 1
        )
        heads = self.model.config.num_heads * sum(x.stays_whole for x in self.spec.layers)

        def time(cache_bytes: float, slots: np.ndarray, tokens: int) -> float:
            attention = 4 * heads * self.model.config.head_dim * slots.sum()
            operations = tokens * (2 * self._params * len(slots) + attention)
            return self._weight_bytes + cache_bytes + machine.operation * operations

        def rate(drafts: int) -> float:
            share = (self.kept + _PRIOR_SHARE * _PRIOR_DRAFTS) / (self.checked + _PRIOR_DRAFTS)
            drafting = machine.chosen_byte * small_bytes + drafts * time(small_bytes, small, 1)
            rating = machine.logit * heads * lengths.sum() * (drafts + 1)
            gained = np.sum(share ** np.arange(drafts + 1))
            return gained / (drafting + time(full_bytes, lengths, drafts + 1) + rating)

        # Each length compiles a check of its own, so there are only three.
        best = max({most, most // 2 or most, most // 4 or most}, key=rate)
        return best if rate(best) * time(full_bytes, lengths, 1) > _MARGIN else 0
