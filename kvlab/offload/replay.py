"""Simulates expert caching policies on a recorded route trace, with modelled hardware."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.configs.fields import check_count
from kvlab.errors import KvlabError
from kvlab.offload import policies
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Pool, distinct
from kvlab.offload.traces import Routed, Trace, read_trace
from kvlab.report import display
from kvlab.report.progress import progress_bar


@dataclass(frozen=True)
class Hardware:
    """The latency model: a link that copies one expert at a time while the device computes."""

    link_gb_per_s: float = 25.0
    layer_us: float = 200.0  # for a layer's attention and router
    expert_us: float = 20.0  # for each expert that runs
    token_us: float = 0.05  # for each token in each expert
    predictor_us: float = 200.0  # for each call of the route predictor

    def __post_init__(self) -> None:
        valid = all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in vars(self).values())
        if not (valid and self.link_gb_per_s):
            raise KvlabError("Give numbers: a link speed above 0, and times of at least 0.")


@dataclass(frozen=True)
class Replayed:
    """The cache traffic and modelled time of one policy at one number of slots."""

    policy: str
    slots: int
    hit_ratio: float
    bytes_moved: int
    modelled_stall_seconds: float
    modelled_seconds: float


@dataclass(frozen=True)
class Replay(display.Shown):
    """The result of `replay_routes`: one run for each policy and number of slots."""

    runs: list[Replayed]
    hardware: Hardware
    expert_bytes: int


def replay_routes(
    trace: Trace | str | Path,
    expert_slots: int | Sequence[int],
    *,
    expert_policy: str | Sequence[str] | Mapping[str, ExpertPolicy] | None = None,
    batch_size: int = 1,
    expert_bytes: int | None = None,
    link_gb_per_s: float = Hardware.link_gb_per_s,
    layer_us: float = Hardware.layer_us,
    expert_us: float = Hardware.expert_us,
    token_us: float = Hardware.token_us,
    predictor_us: float = Hardware.predictor_us,
    progress: bool = True,
) -> Replay:
    """Replays a route trace through expert caching policies, without running the model.

    Hits and bytes moved are those that `generate` would report. Times are modelled.

    Args:
        trace: From `record_routes`.
        expert_slots, expert_policy: One or several. By default, every policy that the trace allows.
        expert_bytes: By default as recorded. Halve a float32 recording's to model bf16.
        link_gb_per_s: The bandwidth from host to device.
        layer_us, expert_us, token_us, predictor_us: Microseconds for a layer's attention, for each
            expert that runs, for each token in an expert, and for a call of the route predictor.
    """
    trace = trace if isinstance(trace, Trace) else read_trace(trace)
    predicted = trace.sequences[0].chances is not None
    machine = Hardware(link_gb_per_s, layer_us, expert_us, token_us, predictor_us)
    if expert_policy is None:
        expert_policy = [name for name in policies.POLICIES if predicted or name != "expertflow"]
    names = expert_policy if isinstance(expert_policy, Collection) else [expert_policy]
    names = [names] if isinstance(names, str) else names
    given = names if isinstance(names, Mapping) else {str(name): name for name in names}
    chosen = {name: policies.expert_policy(x) for name, x in given.items()}
    if not predicted and any(x.forecast == "predictor" for x in chosen.values()):
        raise KvlabError(
            "This trace has no predictions. Make one with kvlab record-routes and a predictor."
        )
    size = trace.expert_bytes if expert_bytes is None else expert_bytes
    check_count("batch_size", batch_size)
    check_count("expert_bytes", size)

    def run(name: str, policy: ExpertPolicy, slots: int) -> Replayed:
        clock = _Timeline(machine, size)
        pool = Pool(clock, policy, trace.sequences[0].routes.shape[1], trace.experts, slots)
        _play(trace, pool, clock, batch_size)
        traffic = (pool.traffic.hit_ratio, pool.traffic.bytes_moved)
        return Replayed(name, slots, *traffic, clock.stalled / 1e6, clock.device_free / 1e6)

    runs = []
    cases = list(itertools.product(np.atleast_1d(expert_slots).tolist(), chosen.items()))
    with progress_bar("Replaying", len(cases), progress) as show:
        for slots, (name, policy) in cases:
            tries = [run(name, policy, slots)]
            if policy is policies.POLICIES["perfect"] and batch_size > 1:  # scheduling can hurt
                tries.append(run(name, replace(policy, schedule=False), slots))
            runs.append(min(tries, key=lambda x: x.modelled_seconds))
            show(len(runs))
    return Replay(runs, machine, size)


def _play(trace: Trace, pool: Pool, clock: "_Timeline", batch_size: int) -> None:
    policy = pool.policy
    for step, real in _steps(trace.sequences, policy.rows_at_once(batch_size)):
        probabilities = None
        if policy.forecast == "predictor":
            probabilities = step.chances
            clock.predict()
        elif policy.forecast == "perfect":
            probabilities = (step.routes[..., None] == np.arange(trace.experts)).any(axis=-2)
        for part in policies.schedule(probabilities, real, batch_size):
            clock.begin_pass()
            pool.begin(None if probabilities is None else probabilities[part])
            routes, early = step.routes[part], step.early[part]
            for layer in range(layers := routes.shape[1]):
                clock.route(routes[:, layer])
                guesses = policy.forecast == "router" and layer + 1 < layers
                pool.serve(
                    layer,
                    distinct(routes[:, layer]),
                    distinct(early[:, layer + 1]) if guesses else None,
                )


def _steps(sequences: list[Routed], rows: int) -> Iterator[tuple[Routed, np.ndarray]]:
    """Yields each batch's prefill and then its decode steps, as [row, time, ...] with a mask."""
    for first in range(0, len(sequences), rows):
        batch = sequences[first : first + rows]
        lengths = np.array([[len(x.tokens)] for x in batch])
        prompts = np.array([[x.prompt_length] for x in batch])
        index = np.arange(prompts.max()) + 0 * prompts
        yield _at(batch, index), index < prompts
        for count in range((lengths - prompts).max()):
            yield _at(batch, prompts + count), prompts + count < lengths


def _at(batch: list[Routed], index: np.ndarray) -> Routed:
    def taken(name: str) -> Any:
        if getattr(batch[0], name) is None:
            return None
        pairs = zip(batch, index, strict=True)
        return np.stack([getattr(x, name).take(i, axis=0, mode="clip") for x, i in pairs])

    return Routed(taken("tokens"), taken("routes"), taken("early"), np.array(0), taken("chances"))


class _Timeline:
    """A simulated device that tracks the link's and the device's busy time, in microseconds.

    The host takes no time, and can start a copy as soon as the router's choice is known.
    """

    def __init__(self, hardware: Hardware, expert_bytes: int) -> None:
        self._hardware, self.expert_bytes = hardware, expert_bytes
        self._routed_at = self._link_free = self.device_free = self.stalled = 0.0
        self._slot_free: dict[int, float] = defaultdict(float)

    def predict(self) -> None:
        self.device_free += self._hardware.predictor_us

    def begin_pass(self) -> None:
        self._routed_at = self.device_free

    def route(self, experts: np.ndarray) -> None:
        self._routed_at = self.device_free = self.device_free + self._hardware.layer_us
        self._tokens = np.bincount(experts.ravel())

    def load(self, slot: int, layer: int, expert: int) -> None:
        start = max(self._routed_at, self._link_free, self._slot_free[slot])
        copying = self.expert_bytes / self._hardware.link_gb_per_s / 1e3
        self._slot_free[slot] = self._link_free = start + copying

    def run(self, slot: int, expert: int) -> None:
        start = max(self.device_free, self._slot_free[slot])
        self.stalled += start - self.device_free
        running = self._hardware.expert_us + self._hardware.token_us * int(self._tokens[expert])
        self._slot_free[slot] = self.device_free = start + running
