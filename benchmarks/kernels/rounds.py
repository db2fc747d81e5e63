"""The row of `benchmarks.accelerator` that times the parts of a `speculative` or `retrieval` round.

Random weights say nothing of how many drafts are kept. So choosing, drafting and the pass over the
full cache are timed apart, and the speed-up is modelled with SmolLM2's tokens per check.
"""

import functools
from typing import Any

import jax
import numpy as np

import kvlab
from benchmarks.common.decoder_state import Decoding
from benchmarks.common.jobs import Job
from benchmarks.common.timing import time_interleaved
from benchmarks.kernels import saving
from kvlab.inference.two_caches.choosing import small_cache
from kvlab.inference.two_caches.full_pass import Check
from kvlab.kernels_pallas.target import is_interpreting
from kvlab.model.cache import on_host
from kvlab.model.cache_spec import CacheSpec
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, device_memory, host_memory
from kvlab.retention.two_caches import TwoCachePolicy

NAME = "Rounds over a full cache"
ROWS, SHARE, ROUNDS = 32, 32, 3
TOKENS_PER_CHECK = 4.5  # SmolLM2-135M gains 4.0 to 6.6 when greedy: benchmarks.speed.speculative


def jobs(shrink: int) -> dict[str, Job]:
    return {NAME: lambda: lambda: measure(shrink)}


def measure(shrink: int) -> dict[str, Any]:
    """Takes 32 rows, or as many as fit in three fifths of the memory. A quarter go to the host."""
    model = saving.with_random_weights(saving.llama("1B", shrink))
    context = max(saving.CONTEXT // shrink, 512)
    free = 0.6 * min(device_memory(None), 4 * host_memory()) - bytes_of(model)
    rows = min(max(ROWS // shrink, 1), int(free / CacheSpec.of(model).bytes_for(context)) or 1)
    budget, fewer = max(context // SHARE, 48), max(rows // 4, 1)
    speculative = kvlab.Speculative(budget=budget, full_cache="device")
    rounds = {
        "speculative": _round(model, rows, context, speculative, TOKENS_PER_CHECK),
        "retrieval": _round(model, fewer, context, kvlab.Retrieval(budget=budget), None),
    }
    return {"context": context, "budget": budget, "rounds": rounds}


def _round(
    model: Decoder, rows: int, context: int, policy: TwoCachePolicy, gained: float | None
) -> dict[str, Any]:
    """Returns each part's seconds. Without `gained`, every draft is kept."""
    drafts, rounds = policy.most_drafts, 1 if is_interpreting() else ROUNDS
    run = Decoding(model, rows, context, drafts, rounds + 1, policy)
    seconds = {"plain step": time_interleaved({"": run}, rounds, 0)[""] / drafts}
    full = on_host(run.cache) if policy.full_cache == "host" else run.cache
    choose = functools.partial(
        small_cache, run.parts, division=policy.division(np.zeros(rows, int))
    )
    tokens, counts = np.ones((rows, drafts + 1), np.int32), np.full(rows, drafts + 1, np.int32)

    def choose_and_draft() -> Any:
        run.cache = choose(full)
        return run()

    def check() -> Any:
        nonlocal full
        found = Check(run.parts, full, tokens, counts)
        logits = found.logits() if policy.checks_drafts else found.last_logits()
        full = found.keep(0 * counts)
        return jax.block_until_ready((logits, full))

    work = {"choosing": lambda: choose(full), "both": choose_and_draft, "pass": check}
    seconds |= time_interleaved(work, rounds, 0)
    both = seconds.pop("both")
    seconds["draft step"] = (both - seconds["choosing"]) / drafts
    gained = gained or drafts + 1
    speed_up = gained * seconds["plain step"] / (both + seconds["pass"])
    return {"rows": rows, "gained": gained, "speed_up": speed_up, "seconds": seconds}
