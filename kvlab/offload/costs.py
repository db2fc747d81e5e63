"""What a missed expert costs on the link and on the host, and how the two divide the misses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.padding import power_of_two

GROUP = 4  # experts in one call on the host, whose cores can then share them
MIN_ROWS = 4  # a CPU is no quicker on fewer tokens, since it waits for the weights


def host_groups(tokens: Sequence[int]) -> Iterator[tuple[range, int]]:
    """Yields each call on the host: its indices into `tokens`, and the rows that it pads to."""
    for first in range(0, len(tokens), GROUP):
        group = range(len(tokens))[first : first + GROUP]
        yield group, power_of_two(max(tokens[n] for n in group), MIN_ROWS)


@dataclass(frozen=True, kw_only=True)
class ExpertCosts:
    """The times by which missed experts are divided between link and host, in microseconds."""

    copy_us: float  # to copy one expert to the device
    host_expert_us: float  # for the host to read one expert's weights
    host_token_us: float = 0.0  # for the host to apply them to each token
    dispatch_us: float = 0.0  # to start each expert on the host, before any copy can start
    round_trip_us: float = 0.0  # once for each layer that uses the host
    layer_us: float = 200.0  # from a layer's last expert to the next router's choice

    def __post_init__(self) -> None:
        valid = all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in vars(self).values())
        if not (valid and self.copy_us):
            raise KvlabError(f"Give finite times of at least 0, and copy_us above 0, not {self}.")

    def host_us(self, tokens: Sequence[int]) -> float:
        """Returns how long the host takes over experts that have these numbers of tokens."""
        rows = sum(len(group) * rows for group, rows in host_groups(tokens))
        return self.round_trip_us + len(tokens) * self.host_expert_us + rows * self.host_token_us

    def host_share(self, tokens: Sequence[int], backlog_us: float) -> int:
        """Returns how many misses the host should take, so that the layer ends soonest.

        `tokens` counts each miss's tokens, the fewest first. The link is busy for `backlog_us`.
        """
        share, soonest = 0, backlog_us + len(tokens) * self.copy_us
        for count in range(1, len(tokens) + 1):
            if (host := self.host_us(tokens[:count])) >= soonest:
                break
            link = max(backlog_us, count * self.dispatch_us) + (len(tokens) - count) * self.copy_us
            if max(host, link) < soonest:
                share, soonest = count, max(host, link)
        return share

    def idle_copies(self, on_host: int) -> int:
        """Returns how many prefetches fill the link until the next layer's copies can start."""
        return round((self.layer_us + on_host * self.dispatch_us) / self.copy_us)
