"""Decides what each slot holds. It is plain NumPy, so that a replay runs the same code."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kvlab.configs.fields import check_count
from kvlab.offload.policies import ExpertPolicy

_MEMORY = 0.8  # of the running mean of each expert's use, from one pass to the next
_ROUTER_TRUST = 0.8  # how often an early router is right, as far as evicting is concerned


class Device(Protocol):
    """Both calls only queue their work. A load waits for the last run that used its slot."""

    expert_bytes: int

    def load(self, slot: int, layer: int, expert: int) -> None: ...

    def run(self, slot: int, expert: int) -> None: ...


@dataclass(frozen=True)
class Traffic:
    """A hit or a miss counts once for each distinct expert of a layer call."""

    hit_ratio: float  # a load that began before the router spoke is a hit, though it costs a copy
    bytes_moved: int
    hits: int
    misses: int

    @classmethod
    def of(cls, hits: int, misses: int, bytes_moved: int) -> "Traffic":
        return cls(hits / max(hits + misses, 1), bytes_moved, hits, misses)

    @classmethod
    def total(cls, parts: Iterable["Traffic"]) -> "Traffic":
        counts = [(0, 0, 0), *((x.hits, x.misses, x.bytes_moved) for x in parts)]
        return cls.of(*map(sum, zip(*counts, strict=True)))


def distinct(experts: np.ndarray) -> np.ndarray:
    return np.unique(experts[experts >= 0])


class Pool:
    """Layers are numbered among those that have experts."""

    def __init__(
        self, device: Device, policy: ExpertPolicy, layers: int, experts: int, slots: int
    ) -> None:
        check_count("expert_slots", slots)
        self.device, self.policy, self._per_layer = device, policy, min(slots, experts)
        self._held = np.full(layers * self._per_layer, -1)  # by slot: layer * experts + expert
        self._slots = np.full((layers, experts), -1)
        self._last_used = np.zeros((layers, experts))
        self._usual = np.full((layers, experts), 0.25)
        self._chances = self._usual.copy()  # of being needed at each layer's next call
        self._hits = self._misses = self._loads = self._runs = 0

    @property
    def traffic(self) -> Traffic:
        return Traffic.of(self._hits, self._misses, self._loads * self.device.expert_bytes)

    def begin(self, chances: np.ndarray | None) -> None:
        """Before a pass. `chances` is [token, layer, expert], if the forecast is by token."""
        if chances is not None:
            self._chances = 1 - np.prod(1 - chances, axis=0, dtype=float)
        self._prefetch(-1, [])

    def serve(self, layer: int, needed: np.ndarray, next_guess: np.ndarray | None) -> None:
        """Runs the distinct experts in `needed`: the resident ones first, and the rest in waves."""
        if next_guess is not None:
            self._chances[layer + 1] *= 1 - _ROUTER_TRUST
            self._chances[layer + 1, next_guess] += _ROUTER_TRUST
        self._usual[layer] *= _MEMORY
        self._usual[layer, needed] += 1 - _MEMORY
        self._chances[layer] = self._usual[layer]
        resident = self._slots[layer, needed] >= 0
        ready, missing = needed[resident].tolist(), needed[~resident].tolist()
        self._hits, self._misses = self._hits + len(ready), self._misses + len(missing)
        while ready or missing:
            busy = self._slots[layer, ready].tolist()
            victims = self._victims(layer, self._waits(layer), busy)
            for slot, expert in zip(victims, missing, strict=False):
                self._load(slot, layer, expert)
                ready.append(expert)
                busy.append(slot)
            if not (missing := missing[len(victims) :]):
                self._prefetch(layer, busy)
            for expert in ready:
                self.device.run(self._slots[layer, expert], expert)
                self._last_used[layer, expert] = self._runs = self._runs + 1
            ready = []

    def _waits(self, now: int) -> np.ndarray:
        """[layer, expert]: the higher, the less it is worth a slot while layer `now` runs."""
        if self.policy.forecast == "none":
            return -self._last_used
        # The expected layer calls until it is next needed, as in Belady's rule.
        layers = len(self._usual)
        distance = (np.arange(layers)[:, None] - now - 1) % layers
        return distance + layers * (1 - self._chances) / np.maximum(self._usual, 0.02)

    def _victims(self, layer: int, waits: np.ndarray, busy: list[int]) -> np.ndarray:
        """The slots that this layer may take, best first."""
        slots = np.arange(len(self._held))
        if not self.policy.shared:
            slots = slots[layer * self._per_layer :][: self._per_layer]
        slots = slots[~np.isin(slots, busy)]
        held = self._held[slots]
        return slots[np.argsort(np.where(held < 0, -np.inf, -waits.flat[held]), stable=True)]

    def _prefetch(self, now: int, busy: list[int]) -> None:
        policy, busy = self.policy, list(busy)
        for layer in range(now + 1, min(now + 1 + policy.ahead, len(self._usual))):
            waits = self._waits(now)
            wanted = np.argsort(waits[layer], stable=True)
            if policy.forecast != "all":
                wanted = wanted[self._chances[layer, wanted] >= policy.threshold]
            slots = self._slots[layer, wanted]
            busy += slots[slots >= 0].tolist()
            for slot, expert in zip(
                self._victims(layer, waits, busy), wanted[slots < 0], strict=False
            ):
                self._load(slot, layer, expert)
                busy.append(slot)

    def _load(self, slot: int, layer: int, expert: int) -> None:
        if self._held[slot] >= 0:
            self._slots.flat[self._held[slot]] = -1
        self._held[slot], self._slots[layer, expert] = layer * self._slots.shape[1] + expert, slot
        self._loads += 1
        self.device.load(slot, layer, expert)
