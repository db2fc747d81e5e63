"""Expert caching and prefetch policies. They affect speed only: the router decides what runs."""

from dataclasses import dataclass
from typing import Literal

from kvlab.errors import KvlabError, unknown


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
    """

    forecast: Literal["none", "history", "all", "router", "predictor", "perfect"]
    shared: bool = True  # one pool for all layers, and not one each
    schedule: bool = False  # whether to regroup two batches' rows by their predicted experts
    ahead: int = 1  # how many layers ahead to prefetch
    threshold: float = 0.5  # an expert is prefetched if its probability of use is at least this

    def rows_at_once(self, batch_size: int) -> int:
        """Returns how many rows decode together: two batches if they are regrouped, else one.

        Two single rows cannot be regrouped, and would only evict each other's experts.
        """
        return batch_size * (2 if self.schedule and batch_size > 1 else 1)


# The thresholds were the quickest in replays of Granite on training prompts: a wrong guess takes
# the link from a copy that is needed.
POLICIES = {
    "lru": ExpertPolicy(forecast="none", shared=False, ahead=0),  # Cache-MoE, arXiv 2312.17238
    "history": ExpertPolicy(forecast="history", threshold=0.9),
    "prefetch-all": ExpertPolicy(forecast="all"),
    "early-router": ExpertPolicy(forecast="router", threshold=0.8),
    "expertflow": ExpertPolicy(forecast="predictor", schedule=True, threshold=0.8),
    "perfect": ExpertPolicy(forecast="perfect", schedule=True),
}


def default_policy(batch_size: int) -> ExpertPolicy:
    """Returns the policy for a run without a route predictor.

    A batch of 4 keeps the link busy with needed copies, so that prefetching only delays them.
    """
    return POLICIES["early-router" if batch_size < 4 else "lru"]


def expert_policy(policy: str | ExpertPolicy) -> ExpertPolicy:
    if not isinstance(policy, ExpertPolicy):
        if policy not in POLICIES:
            raise KvlabError(unknown("expert policy", str(policy), POLICIES))
        return POLICIES[policy]
    if policy.forecast not in (known := {x.forecast for x in POLICIES.values()}):
        raise KvlabError(unknown("forecast", str(policy.forecast), known))
    if policy.schedule and policy.forecast not in ("predictor", "perfect"):
        raise KvlabError("Scheduling needs each token's routes. Use the forecast 'predictor'.")
    return policy
