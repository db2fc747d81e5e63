"""Decides which prompt decodes in which row. It runs on the host alone."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from kvlab.inference.text import Output, Transcript


@dataclass
class Request:
    """One prompt, and what has been generated for it so far."""

    index: int  # among the caller's prompts
    prompt: np.ndarray
    max_new_tokens: int
    stream: int  # which random numbers it samples with
    transcript: Transcript
    start_row: int = 0  # of the cache that it continues
    room: float = math.inf  # the new tokens that fit in the model's context
    log_probabilities: list[float] = field(default_factory=list)
    seconds: float = 0.0  # its share of the decoding time

    @property
    def token_limit(self) -> int:
        return int(min(self.max_new_tokens, self.room))

    @property
    def remaining(self) -> int:
        return 0 if self.transcript.stopped else self.token_limit - len(self.transcript.tokens)

    @property
    def output(self) -> Output:
        """The result of a request that has ended."""
        output = self.transcript.output
        is_cut = output.finish_reason == "length" and self.room < self.max_new_tokens
        return replace(
            output,
            finish_reason="context" if is_cut else output.finish_reason,
            logprobs=self.log_probabilities[: len(output.tokens)],
        )

    @property
    def decoded(self) -> int:
        """The tokens that came from decode steps. The first comes from the prefill."""
        return len(self.log_probabilities) - 1

    @property
    def prefix(self) -> tuple[int, bytes]:
        """Requests with equal prefixes can share one prefill."""
        return self.start_row, self.prompt.astype(np.int32).tobytes()


class Scheduler:
    """A queue of requests, and the rows that they decode in.

    With `refills` it is continuous batching: a request takes a row as soon as one is free.
    Without, a batch starts only when the one before it has ended.
    """

    def __init__(self, requests: Iterable[Request], batch_size: int, refills: bool) -> None:
        # Long answers go first, so that the last ones do not decode beside idle rows.
        self.waiting = deque(sorted(requests, key=lambda x: -x.token_limit * refills))
        self.rows: list[Request | None] = []
        self._batch_size, self._refills = batch_size, refills

    @property
    def active(self) -> dict[int, Request]:
        return {row: x for row, x in enumerate(self.rows) if x is not None}

    @property
    def wants_a_row(self) -> bool:
        return self._refills and bool(self.waiting)

    def start_batch(self) -> list[Request]:
        """Fills all rows anew. The last batch may have fewer."""
        batch = [self.waiting.popleft() for _ in range(min(self._batch_size, len(self.waiting)))]
        self.rows = [*batch]
        return batch

    def admit(self) -> tuple[int, Request] | None:
        """Puts the next request in a free row, if there are both."""
        if not (self.wants_a_row and None in self.rows):
            return None
        row = self.rows.index(None)
        self.rows[row] = request = self.waiting.popleft()
        return row, request

    def release(self) -> dict[int, Request]:
        """Frees the rows whose requests have ended, and returns those requests by row."""
        ended = {row: x for row, x in self.active.items() if not x.remaining}
        self.rows = [None if row in ended else x for row, x in enumerate(self.rows)]
        return ended
