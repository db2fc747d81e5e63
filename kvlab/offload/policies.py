"""Expert caching and prefetch policies. They affect speed only: the router decides what runs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvlab.errors import KvlabError, unknown
from kvlab.offload.costs import ExpertCosts

_K_MEANS_ROUNDS = 10


@dataclass(frozen=True, kw_only=True)
class ExpertPolicy:
    """An expert cache's eviction and prefetch settings, which can be combined for an ablation.

    A forecast says which experts the coming layers will need:

        none       nothing, and the least recently used expert goes first
        history    those that recent passes needed
        all        every one
        router     the next layer's router, run early on this layer's hidden state
        predictor  the route predictor, run on the input tokens
        perfect    the true ones, which only a replay knows

    With `host`, the missed experts that have the fewest tokens run on the host while the others are
    copied, and prefetches only fill the link's idle time. True measures this machine's costs.
    """

    # One of those above.
    forecast: Literal["none", "history", "all", "router", "predictor", "perfect"]
    shared: bool = True  # one pool for all layers, and not one each
    schedule: bool = False  # whether to regroup two batches' rows by their predicted experts
    ahead: int = 1  # how many layers ahead to prefetch
    threshold: float = 0.5  # an expert is prefetched if its probability of use is at least this
    # Whether the host runs some missed experts. Measured costs vary, so the division of the misses,
    # and with it bfloat16's rounding, can differ between runs. An `ExpertCosts` fixes it.
    host: bool | ExpertCosts = False

    def __repr__(self) -> str:
        # Files of saved answers are named after this text, so an unused `host` must not change it.
        shown = (f"{name}={x!r}" for name, x in vars(self).items() if name != "host" or x)
        return f"ExpertPolicy({', '.join(shown)})"

    def rows_at_once(self, batch_size: int) -> int:
        """Returns how many rows decode together: two batches if they are regrouped, else one.

        Two single rows cannot be regrouped, and would only evict each other's experts.
        """
        return batch_size * (2 if self.schedule and batch_size > 1 else 1)


# The thresholds gave the lowest latency in replays of Granite on training prompts. They are high
# because a wrong prefetch delays the copies that are needed.
POLICIES = {
    "lru": ExpertPolicy(forecast="none", shared=False, ahead=0),  # Cache-MoE, arXiv 2312.17238
    "history": ExpertPolicy(forecast="history", threshold=0.9),
    "prefetch-all": ExpertPolicy(forecast="all"),
    "early-router": ExpertPolicy(forecast="router", threshold=0.8),
    "expertflow": ExpertPolicy(forecast="predictor", schedule=True, threshold=0.8),
    "perfect": ExpertPolicy(forecast="perfect", schedule=True),
    "hybrid": ExpertPolicy(forecast="history", host=True),
    "expertflow-hybrid": ExpertPolicy(forecast="predictor", schedule=True, host=True),
}


def default_policy(batch_size: int) -> ExpertPolicy:
    """Returns the policy for a run without a route predictor.

    A batch of 4 keeps the link busy with needed copies, so that prefetching only delays them.
    """
    return POLICIES["early-router" if batch_size < 4 else "lru"]


def expert_policy(policy: str | ExpertPolicy) -> ExpertPolicy:
    """Returns the policy of this name, or checks one that the user has built."""
    if not isinstance(policy, ExpertPolicy):
        if not isinstance(policy, str) or policy not in POLICIES:
            raise KvlabError(unknown("expert policy", str(policy), POLICIES))
        return POLICIES[policy]
    if policy.forecast not in (known := {x.forecast for x in POLICIES.values()}):
        raise KvlabError(unknown("forecast", str(policy.forecast), known))
    if policy.schedule and policy.forecast not in ("predictor", "perfect"):
        raise KvlabError("Scheduling needs each token's routes. Use the forecast 'predictor'.")
    if not isinstance(policy.host, bool | ExpertCosts):
        raise KvlabError(f"host must be True, False or a kvlab.ExpertCosts, not {policy.host!r}.")
    return policy


def schedule(
    probabilities: np.ndarray | None, real: np.ndarray, batch_size: int | None
) -> list[np.ndarray]:
    """Splits the mask `real` [row, time] into one mask per pass, grouping rows by their experts.

    This is ExpertFlow's token scheduler. `probabilities` [row, time, layer, expert] is the routing
    forecast.
    """
    rows = np.flatnonzero(real.any(axis=1))
    if probabilities is None or batch_size is None or len(rows) <= batch_size:
        return [real]
    needs = 1 - np.prod(1 - probabilities * real[..., None, None], axis=1, dtype=float)
    first = np.isin(np.arange(len(real)), rows[halve(needs[rows].reshape(len(rows), -1))])
    return [real & first[:, None], real & ~first[:, None]]


def halve(needs: np.ndarray) -> np.ndarray:
    """Returns one of two equal clusters of rows, by k-means started from the principal axis."""
    centred = needs - needs.mean(axis=0)
    projection = np.linalg.eigh(centred @ centred.T)[1][:, -1]
    # An eigenvector's sign is arbitrary, so fix it.
    projection *= np.sign(projection[np.abs(projection).argmax()])
    for _ in range(_K_MEANS_ROUNDS):
        first, second = np.array_split(np.argsort(projection, stable=True), 2)
        projection = centred @ (centred[second].mean(axis=0) - centred[first].mean(axis=0))
    return first
