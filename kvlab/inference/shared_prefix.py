"""One copy of a prefix for all rows of a batch: a document, or a prompt that is sampled often."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import jax
import numpy as np

from kvlab.attention import SlotCache
from kvlab.inference.prompts import bucket
from kvlab.inference.requests import Job
from kvlab.inference.runner import Prefilled, Runner
from kvlab.kernels_pallas.blocks import slot_multiple
from kvlab.kernels_pallas.padding import round_up
from kvlab.model.cache import Cache, record_of, recorded, take_rows
from kvlab.model.memory import bytes_of

MIN_SHARED_TOKENS = 256  # a shorter prefix is copied, which saves compiling


@dataclass(frozen=True)
class SharedPrefix:
    """The layers of a cache that all rows attend to, and the rest, of which each has a copy.

    Only a cache that never changes can be shared. Under a policy each row evicts from its own copy.
    """

    layers: tuple[SlotCache | None, ...]
    rest: Cache  # of one row, with the shared layers emptied
    prompt: Prefilled | None  # if the prefix is the rows' whole prompt: its logits, and `rest`
    key: Any  # of the jobs that it serves

    @classmethod
    def of(cls, runner: Runner, waiting: Sequence[Job], rows: int) -> "SharedPrefix | None":
        """Returns what a batch of the first jobs shares, which it prefills if need be, or None."""
        request, key = waiting[0].request, _key(waiting[0])
        length, prompt, cache = request.prefix_length or len(request.prompt), None, request.prefix
        served = [*takewhile(lambda x: _key(x) == key, waiting)]
        # The caller keeps its cache, so even a single row's copy would double the memory.
        saves_a_copy = rows > 1 or cache is not None
        if not (key and saves_a_copy and len(served) >= rows and length >= MIN_SHARED_TOKENS):
            return None
        # Other jobs must wait until the batch has ended, which long answers would not be worth.
        if len(served) < len(waiting) and waiting[0].token_limit > length:
            return None
        if not any(can_share := _sharable_layers(runner)):
            return None
        if cache is None:
            cache = (prompt := runner.prefill([request.prompt])).cache
        each = list(zip(cache.layers, can_share, strict=True))
        rest = replace(cache, layers=tuple(_emptied(x) if shared else x for x, shared in each))
        rest = recorded(rest, record_of(cache))
        layers = tuple(x if shared else None for x, shared in each)
        return cls(layers, rest, prompt and prompt._replace(cache=rest), key)

    @property
    def nbytes(self) -> int:
        return bytes_of(self.layers)

    def serves(self, job: Job) -> bool:
        return _key(job) == self.key

    def slots_for(self, job: Job) -> np.ndarray:
        """Returns the slots of a job's row. They are rounded finely, since each row has them."""
        tokens = job.token_limit + (0 if self.prompt else len(job.request.prompt))
        own = round_up(round_up(tokens, 16) if tokens <= 64 else bucket(tokens), slot_multiple())
        return np.where([[x is not None] for x in self.layers], own, job.slots)

    def prefill(self, runner: Runner, jobs: Sequence[Job], capacity: np.ndarray) -> Prefilled:
        """Returns a row for each job, which holds only what follows the prefix."""
        rows = np.zeros(len(jobs), int)
        if self.prompt is None:
            prompts = [x.request.prompt for x in jobs]
            return runner.prefill(
                prompts, capacity, prefix=self.rest, rows=rows, shared=self.layers
            )
        logits, _, peak_bytes = self.prompt
        return Prefilled(logits[rows], take_rows(self.rest, rows, capacity), peak_bytes)


def _key(job: Job) -> Any:
    """Returns a value that is equal for jobs with one prefix, or None if the job cannot share."""
    request = job.request
    if (
        request.return_cache
        or job.transcript.tokens
        or (request.prefix and request.prefix.batch > 1)
    ):
        return None
    return id(request.prefix) if request.prefix else request.prefill_key


def _sharable_layers(runner: Runner) -> list[bool]:
    """int4 is left out: each row's latest tokens are exact, and then quantised in the prefix."""
    if runner.spec.policy or runner.experts:
        return []
    layers = jax.eval_shape(lambda x: runner.spec.empty_layers(x, 1), runner.model)
    return [
        getattr(block.attention, "can_share_prefix", False) and state.exact is None
        for block, (state, _) in zip(runner.model.blocks, layers, strict=True)
    ]


@jax.jit
def _emptied(layer: SlotCache) -> SlotCache:
    return replace(layer.first(1), lengths=0 * layer.lengths)
