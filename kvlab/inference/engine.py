"""The decode engine: prefills requests, moves them into rows of one cache, and runs the loop."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.attention import SlotCache
from kvlab.inference import loop
from kvlab.inference.prefilling import (
    Prefilled,
    decoding_capacity,
    not_finite,
    read_prompts,
    require_cache_memory,
)
from kvlab.inference.sampling import Sampler
from kvlab.inference.scheduler import Request, Scheduler
from kvlab.inference.text import Output
from kvlab.inference.usage import CacheUsage
from kvlab.model.cache import (
    Cache,
    filled_slots,
    has_movable_rows,
    put_row,
    record_of,
    recorded,
    resize,
    sequence_bytes,
    take_rows,
)
from kvlab.model.decoder import Decoder
from kvlab.offload.expert_cache import ExpertCache
from kvlab.parallel.hosts import fetch

_STEPS_BETWEEN_LOOKS = 8  # for stop strings, which only the host can see


class Finished(NamedTuple):
    request: Request
    output: Output
    usage: CacheUsage
    cache: Cache | None  # its row, if the engine keeps them


@dataclass
class Engine:
    """Runs one call's requests. Each continues a row of `start`, which is never changed."""

    model: Decoder
    start: Cache
    sampler: Sampler
    seed: int = 0
    prefill_chunk: int | None = None
    experts: ExpertCache | None = None
    keeps_caches: bool = False
    on_tokens: Callable[[Request], None] | None = None
    streams_text: bool = False  # whether `on_tokens` wants each token as it comes
    prefill_bytes: int = field(default=0, init=False)

    def run(self, requests: Sequence[Request], batch_size: int) -> Iterator[list[Finished]]:
        """Yields the requests as they end, in any order."""
        # Offloading schedules its experts for whole batches, as a replay of their routes does.
        self._moves_rows = self.experts is None and has_movable_rows(self.model, self.start)
        self._scheduler = scheduler = Scheduler(requests, batch_size, self._moves_rows)
        self._before, self._shared = record_of(self.start).fetched(), dict[Any, Prefilled]()
        self._filled_before = filled_slots(self.start) if self.start.shares else None
        self._sizes: Any = (
            np.unique([*map(self._slots_for, requests)], axis=0) if self._moves_rows else []
        )
        while scheduler.waiting or scheduler.active:
            if not scheduler.active:
                self._start_batch(scheduler.start_batch())
            while admitted := scheduler.admit():
                self._admit(*admitted)
            if all(request.remaining for request in scheduler.active.values()):
                self._decode()
            if ended := scheduler.release():
                yield self._finish(ended)
        del self._cache

    def _start_batch(self, requests: list[Request]) -> None:
        vars(self).pop("_cache", None)  # before the next one is allocated
        self._capacity = self._capacity_for(np.max([*map(self._slots_for, requests)], axis=0))
        keys = [x.prefix if self._moves_rows else x.index for x in requests]
        distinct = dict(zip(keys, requests, strict=True))
        logits, cache, _ = self._prefill([*distinct.values()])
        if len(distinct) < len(requests):
            require_cache_memory(self.model, cache, len(requests), self._capacity)
            order = {key: index for index, key in enumerate(distinct)}
            rows = np.array([order[key] for key in keys])
            logits, cache = logits[rows], take_rows(cache, rows)
        self._cache, self._sequences = cache, self._first_tokens(requests, logits, cache)
        self._compile()

    def _admit(self, row: int, request: Request) -> None:
        slots = self._slots_for(request)
        if any(self._cache.capacities) and np.any(slots > self._capacity):
            self._capacity = np.maximum(self._capacity, self._capacity_for(slots))
            require_cache_memory(self.model, self._cache, self._cache.batch, self._capacity)
            self._cache = resize(self._cache, self._capacity)
            self._compile()
        key, waiting = (request.prefix, self._capacity.tobytes()), self._scheduler.waiting
        prefilled = self._shared.get(key) or self._prefill([request])
        self._shared = {key: prefilled} if waiting and waiting[0].prefix == request.prefix else {}
        sequence = self._first_tokens([request], prefilled.logits, prefilled.cache)
        self._cache = put_row(self._cache, row, prefilled.cache)
        self._sequences = loop.put_sequence(self._sequences, row, sequence)

    def _slots_for(self, request: Request) -> np.ndarray:
        prefix = self._before.fed[request.start_row]
        return decoding_capacity(self.start, len(request.prompt), request.token_limit, prefix)

    def _capacity_for(self, slots: np.ndarray) -> np.ndarray:
        """Also fits the other requests that need up to twice as much, since growing compiles."""
        return np.max([slots, *(x for x in self._sizes if x.sum() <= 2 * slots.sum())], axis=0)

    def _prefill(self, requests: list[Request]) -> Prefilled:
        prefilled = read_prompts(
            self.model,
            [x.prompt for x in requests],
            self.start,
            self._capacity,
            rows=[x.start_row for x in requests],
            chunk=self.prefill_chunk,
            forward=self.experts,
        )
        self.prefill_bytes = max(self.prefill_bytes, prefilled.peak_bytes)
        return prefilled

    def _first_tokens(self, requests: list[Request], logits: Any, cache: Cache) -> loop.Sequences:
        seen = None
        if self.sampler.repetition_penalty is not None:
            seen = np.array([np.isin(range(logits.shape[1]), self.history(x)) for x in requests])
        streams = np.array([x.stream for x in requests]).astype(np.uint32)
        key = jax.random.key(self.seed)
        sequences = loop.first_tokens(logits, cache, key, streams, seen, self.sampler)
        first = fetch(sequences.token)[:, None], fetch(sequences.log_probability)[:, None]
        for request, token, log_probability in zip(requests, *first, strict=True):
            self._extend(request, token, log_probability, cache)
        return sequences

    def history(self, request: Request) -> np.ndarray:
        """Returns the tokens before its output, as far as the host has seen them."""
        earlier = self._before.tokens
        return np.append(earlier[request.start_row], request.prompt) if earlier else request.prompt

    def _extend(self, request: Request, tokens: Any, log_probabilities: Any, cache: Cache) -> None:
        if not np.isfinite(log_probabilities).all():
            raise not_finite(cache)
        request.transcript.extend(tokens, tokens[-1] in self.sampler.stop_tokens)
        request.log_probabilities += log_probabilities.tolist()
        if self.on_tokens:
            self.on_tokens(request)

    def _run_loop(self, remaining: dict[int, int], steps: int) -> loop.Decoded:
        run: Any = (
            functools.partial(loop.decode_offloaded, self.experts) if self.experts else loop.decode
        )
        limits = np.array([remaining.get(row, 0) for row in range(self._cache.batch)], np.int32)
        self._cache, self._sequences, decoded = run(
            self.model,
            self._cache,
            self._sequences,
            self.sampler,
            limits,
            steps,
            self._scheduler.wants_a_row,
        )
        return jax.tree.map(fetch, decoded)

    def _compile(self) -> None:
        """Keeps compiling out of the timing. The loop's own outputs may be placed differently."""
        for _ in range(2):
            self._run_loop({}, 0)

    def _decode(self) -> None:
        active, steps = self._scheduler.active, loop.MOST_STEPS
        if any(x.transcript.has_stop_strings for x in active.values()):
            # Steps past a stop string would show in a returned cache, or in what a policy kept.
            steps = 1 if self.keeps_caches or self.start.policy else _STEPS_BETWEEN_LOOKS
        started = time.perf_counter()
        remaining = {row: request.remaining for row, request in active.items()}
        decoded = self._run_loop(remaining, 1 if self.streams_text else steps)
        seconds_per_token = (time.perf_counter() - started) / decoded.counts.sum()
        for row, request in active.items():
            new = np.s_[row, : decoded.counts[row]]
            request.seconds += float(seconds_per_token * decoded.counts[row])
            self._extend(request, decoded.tokens[new], decoded.log_probabilities[new], self._cache)

    def _finish(self, ended: dict[int, Request]) -> list[Finished]:
        peaks, finished = fetch(self._sequences.peak_slots), {}
        for row, request in ended.items():
            output = request.output
            if state := self._cache.policy_state:
                lost = bool(fetch(state.lost_answer)[row])
                output = replace(
                    output, answer_evicted=lost, kept_share=_kept_share(self._cache, row)
                )
            # A row runs on for a few steps before the host sees its stop string.
            tokens = int(min(peaks[row], self._length(request) - 1))
            prompt_length = self._length(request) - len(request.transcript.tokens)
            slots: Any = tokens
            if self._filled_before is not None:  # a head regains nothing that it evicted earlier
                added = len(request.prompt) + len(request.transcript.tokens) - 1
                slots = np.minimum(tokens, self._filled_before[request.start_row] + added)
            needed = sequence_bytes(self.model, self._cache, slots, prompt_length)
            usage = CacheUsage(tokens, needed, self._cache.nbytes)
            finished[row] = Finished(request, output, usage, None)
        if not self.keeps_caches:
            return [*finished.values()]
        self._run_loop(dict.fromkeys(ended, 1), 1)  # caches the last token of each
        return [x._replace(cache=self._copy_of(row, x.request)) for row, x in finished.items()]

    def _length(self, request: Request) -> int:
        before = self._before.fed[request.start_row]
        return int(before + len(request.prompt) + len(request.transcript.tokens))

    def _copy_of(self, row: int, request: Request) -> Cache:
        cache, length = take_rows(self._cache, np.array([row])), self._length(request)
        tokens = np.append(self.history(request), request.transcript.tokens)
        record = replace(
            self._before,
            fed=np.array([length]),
            filled=self._before.filled[[request.start_row]]
            + len(request.prompt)
            + len(request.transcript.tokens),
            prompt_lengths=np.array([length - len(request.transcript.tokens)]),
            capacities=cache.capacities,
            tokens=(tokens,) if self._before.tokens else None,
        )
        return recorded(cache, record)


def _kept_share(cache: Cache, row: int) -> list[float]:
    """Returns, for each token that the row has read, the share of layers and heads that hold it."""
    layers = [x for x in cache.layers if isinstance(x, SlotCache) and x.stats]
    positions = [fetch(x)[row] for x in _held_positions(layers)]
    held = np.concatenate(positions, axis=None)
    counts = np.bincount(held[held >= 0], minlength=fetch(cache.next_position)[row])
    return (counts / sum(map(len, positions))).tolist()


@jax.jit
def _held_positions(layers: list[SlotCache]) -> list[jax.Array]:
    return [jnp.where(x.filled_by_head, x.token_positions, -1) for x in layers]
