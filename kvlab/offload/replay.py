"""Simulates expert caching policies on a recorded route trace, with modelled hardware."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kvlab.configs.fields import check_count
from kvlab.errors import KvlabError
from kvlab.offload import policies
from kvlab.offload.costs import ExpertCosts
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Pool, distinct
from kvlab.offload.timeline import Hardware, Timeline
from kvlab.offload.traces import Routed, Trace, read_trace
from kvlab.report import display
from kvlab.report.progress import progress_bar


@dataclass(frozen=True)
class Replayed:
    """The cache traffic and modelled time of one policy at one number of slots."""

    policy: str
    slots: int
    hit_ratio: float
    bytes_moved: int
    modelled_stall_seconds: float
    modelled_seconds: float
    on_host: int = 0  # the misses that ran on the host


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
    host_gb_per_s: float = Hardware.host_gb_per_s,
    host_token_us: float = Hardware.host_token_us,
    dispatch_us: float = Hardware.dispatch_us,
    round_trip_us: float = Hardware.round_trip_us,
    memory_gb_per_s: float = Hardware.memory_gb_per_s,
    token_bytes: int = Hardware.token_bytes,
    progress: bool = True,
) -> Replay:
    """Replays a route trace through expert caching policies, without running the model.

    Hits and bytes moved are those that `generate` would report, given the same `ExpertCosts` if the
    host runs experts. Times are modelled.

    Args:
        trace: From `record_routes`.
        expert_slots, expert_policy: One or several. By default, every policy that the trace allows.
        expert_bytes: By default as recorded. Halve a float32 recording's to model bf16.
        link_gb_per_s: The bandwidth from host to device.
        layer_us, expert_us, token_us, predictor_us: Microseconds for a layer's attention, for each
            expert that runs, for each token in an expert, and for a call of the route predictor.
        host_gb_per_s: How fast the host's CPU reads the weights of the experts that it runs.
        host_token_us, dispatch_us, round_trip_us: As in `ExpertCosts`.
        memory_gb_per_s: The bandwidth of host memory, which that CPU shares with the link.
        token_bytes: The size of a token's hidden state.
        batch_size: How many of the trace's sequences decode at once.
        progress: As for `fit`.
    """
    trace = trace if isinstance(trace, Trace) else read_trace(trace)
    predicted = trace.sequences[0].chances is not None
    device = (link_gb_per_s, layer_us, expert_us, token_us, predictor_us)
    host = (host_gb_per_s, host_token_us, dispatch_us, round_trip_us, memory_gb_per_s)
    machine = Hardware(*device, *host, token_bytes)
    if expert_policy is None:
        expert_policy = [
            name for name, x in policies.POLICIES.items() if predicted or x.forecast != "predictor"
        ]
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
        clock, layers = Timeline(machine, size), trace.sequences[0].routes.shape[1]
        costs = policy.host if isinstance(policy.host, ExpertCosts) else machine.costs(size)
        pool = Pool(clock, policy, layers, trace.experts, slots, costs if policy.host else None)
        _play(trace, pool, clock, batch_size)
        traffic = (pool.traffic.hit_ratio, pool.traffic.bytes_moved)
        seconds = (clock.stalled / 1e6, clock.device_free / 1e6)
        return Replayed(name, slots, *traffic, *seconds, pool.traffic.on_host)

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


def _play(trace: Trace, pool: Pool, clock: Timeline, batch_size: int) -> None:
    policy = pool.policy
    for step, real in _steps(trace.sequences, policy.rows_at_once(batch_size)):
        probabilities = None
        if policy.forecast == "predictor":
            probabilities = step.chances
            clock.predict()
        elif policy.forecast == "perfect":
            probabilities = (step.routes[..., None] == np.arange(trace.experts)).any(axis=-2)
        for part in policies.schedule(probabilities, real, batch_size):
            clock.begin_pass(real.size)
            pool.begin(None if probabilities is None else probabilities[part])
            routes, early = step.routes[part], step.early[part]
            for layer in range(layers := routes.shape[1]):
                clock.route(routes[:, layer])
                guesses = policy.forecast == "router" and layer + 1 < layers
                guess = distinct(early[:, layer + 1]) if guesses else None
                pool.serve(layer, routes[:, layer], guess)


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
