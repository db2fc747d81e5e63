"""The rows of `benchmarks.accelerator` that time linear attention and offloaded experts.

Each model has random weights, and is built while it is measured, so that no two share the device.
"""

import functools
from typing import Any

import numpy as np

import kvlab
from benchmarks.common.jobs import Job
from benchmarks.common.timing import time_interleaved
from benchmarks.kernels import saving
from benchmarks.speed import long_context
from kvlab.checkpoints.models import loaded
from kvlab.model.memory import device_memory
from kvlab.model.size import model_size
from kvlab.offload.expert_cache import ExpertCache
from kvlab.offload.policies import POLICIES

ROUNDS, STEPS = 3, 16


def linear_jobs(shrink: int, peaks: dict[str, float]) -> dict[str, Job]:
    return {"Kimi Linear against MLA": lambda: lambda: linear_against_latent(shrink, peaks)}


def expert_jobs(shrink: int) -> dict[str, Job]:
    def job(batch: int) -> Job:
        return lambda: lambda: offloaded_experts(shrink, batch)

    name = "Generating with offloaded experts"
    return {name: job(1), f"{name}, 8 rows": job(8)}


def linear_against_latent(shrink: int, peaks: dict[str, float]) -> dict[str, Any]:
    """Times a step at 1M tokens, or at the longest half of that whose caches fit the device."""
    shapes: dict[str, Any] = dict(long_context.SHAPES)
    shapes |= {x: max(shapes[x] // shrink, 32) for x in ("width", "mlp_width")}
    models = {x: (long_context.model_of(shapes, attention=x), 1) for x in ("kimi-linear", "mla")}
    token_bytes = sum(model_size(x.config).cache_bytes_per_token for x, _ in models.values())
    context = max((1 << 20) // shrink**2, 64)
    while context * token_bytes > device_memory(None) / 2:
        context //= 2
    found = long_context.measure(models, context, peaks)
    return {"context": context, **found, **found["floors"]["kimi-linear"]}


def offloaded_experts(shrink: int, batch: int) -> dict[str, Any]:
    """A quarter of the experts fit the device. `lru` loses only if copies overlap computation."""
    moe = {"num_experts": 8, "top_k": 2, "width": max(2048 // shrink, 8)}
    config = saving.llama("1B", shrink, moe=moe, vocab_size=257)
    model = loaded(saving.with_random_weights(config), experts_on_host=True)
    prompt = np.random.default_rng(0).integers(256, size=(batch, 16)).tolist()
    run = functools.partial(kvlab.generate, model, prompt, max_new_tokens=STEPS, ignore_eos=True)
    traffic = {}

    def generate(policy: str) -> None:
        traffic[policy] = vars(run(batch_size=batch, expert_slots=2, expert_policy=policy).experts)

    work = {x: functools.partial(generate, x) for x in ("hybrid", "early-router", "lru")}
    seconds = time_interleaved(work, ROUNDS, 0)
    costs = ExpertCache(model, 2, POLICIES["hybrid"], None).pool.costs
    return {"seconds": seconds, "traffic": traffic, "costs": vars(costs)}
