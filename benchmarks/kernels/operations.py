"""The rows of `benchmarks.accelerator` that check and time each operation."""

import functools
from typing import Any

import jax

from benchmarks.common.jobs import Job, Measure
from benchmarks.common.timing import device_profile, time_interleaved
from benchmarks.kernels import peers
from benchmarks.kernels.cases import (
    Case,
    causal,
    decode,
    delta_rule,
    grouped,
    pooled,
    prepare_check,
)
from kvlab.kernels_pallas.checks import TOLERANCES, relative_error
from kvlab.kernels_pallas.target import in_mode

REHEARSAL = 512  # the `shrink` from which every case is small enough for the interpreter


def fewer(count: int, shrink: int) -> int:
    """Returns a number of rows or heads, or 1 in a rehearsal, where each takes seconds."""
    return count if shrink < REHEARSAL else 1


def checks(dtype: str, shrink: int = 1) -> dict[str, Case]:
    """Returns the correctness cases, with odd sizes, padding, packed documents and ragged rows."""
    forms = {"gqa": 3, "mla": 512, "factored": 46, "rebuilt": 46}
    sizes = (600, 1024, 1100, 16500, 700)
    time, whole, slots, long, text = (x // (1 if shrink < REHEARSAL else 4) for x in sizes)
    heads = fewer(3, shrink)
    return {
        "KDA": delta_rule(2, time, heads, True, dtype, ragged=True).with_backward(),
        "GDN": delta_rule(2, time // 2, heads, False, dtype, ragged=True).with_backward(),
        "KDA step": delta_rule(2, 1, 3, True, dtype),
        "GDN step": delta_rule(2, 1, 3, False, dtype),
        "decode whole blocks": decode("gqa", 4, whole, 6, 3, True, dtype, ragged=True),
        "decode by head": pooled(4, whole, 6, 3, None, dtype),
        "decode int8 by head": pooled(4, whole, 6, 3, 8, dtype),
        "decode long mla": decode("mla", fewer(2, shrink), long, 6, 128, True, dtype),
        "decode int8 gqa": decode("gqa", 4, slots, 6, 3, True, dtype, ragged=True, bits=8),
        "decode int4 mla": decode("mla", 4, slots, 6, 512, True, dtype, ragged=True, bits=4),
        "causal, windowed": causal(
            2, text, 3, 3, 128, dtype, window=130, has_sinks=True
        ).with_backward(),
        "causal": causal(2, text, 3, 3, 192, dtype, ragged=True).with_backward(),
        "experts": grouped(text, 9, 200, 300, dtype).with_backward(),
    } | {
        f"decode {x}": decode(x, 4, slots, 6, size, True, dtype, ragged=True)
        for x, size in forms.items()
    }


def timings(shrink: int) -> dict[str, Case]:
    """Returns the cases to time, at a large model's sizes divided by `shrink`."""
    time, slots, experts, batch = (max(x // shrink, 1) for x in (8192, 32768, 256, 128))
    few = functools.partial(fewer, shrink=shrink)
    differentiable = {
        "KDA": delta_rule(1, time, few(24)),
        "GDN": delta_rule(1, time, few(24), per_channel=False),
        "Causal, one document (by cuDNN on a GPU)": causal(2, time // 2, few(32), 1),
        "Causal, four documents": causal(2, time // 2, few(32), 4),
        "Experts": grouped(4 * time, experts, 2304, 1024),
    }
    cases: dict[str, Case] = {}
    for name, case in differentiable.items():
        cases |= {name: case, f"{name}, with backward": case.with_backward()}
    return cases | {
        "KDA, float32": delta_rule(1, time, few(24), dtype="float32"),
        "KDA step, batch 128": delta_rule(batch, 1, few(32)),
        "Experts, 8 rows": grouped(8, experts, 2304, 1024),
        "Decode MHA": decode("gqa", few(8), slots, 32, 32),
        "Decode GQA 32/8": decode("gqa", few(16), slots, 32, 8),
        "Decode GQA 32/8, int8": decode("gqa", few(16), slots, 32, 8, bits=8),
        "Decode GQA 32/8, int8 by head": pooled(few(16), max(slots // 8, 64), 32, 8, 8),
        "Decode GQA 32/8, int4": decode("gqa", few(16), slots, 32, 8, bits=4),
        "Decode GQA 32/8, with mass": decode("gqa", few(16), slots, 32, 8, mass=True),
        "Decode GQA 32/8, 512 slots": decode("gqa", 1, 512, 32, 8),
        "Decode MQA": decode("gqa", few(128), slots, 32, 1),
        "Decode MLA 6 heads, latent 128": decode("mla", few(128), slots, 6, 128),
        "Decode MLA 32 heads, latent 512": decode("mla", few(64), slots, 32, 512),
        "Decode LRKV 6 heads, rank 46": decode("factored", few(32), slots, 6, 46),
        "Decode LRKV 32 heads, rank 54": decode("factored", few(8), slots, 32, 54),
        "Decode LRKV 32 heads, rebuilt": decode("rebuilt", few(8), slots, 32, 54),
    }


def check_jobs(shrink: int, kernels: str = "auto") -> dict[str, Job]:
    """`kernels` is as for KVLAB_KERNELS. Mosaic GPU has no float32 kernels."""
    dtypes, suffix = (["bfloat16"], ", mosaic") if kernels == "mosaic" else (TOLERANCES, "")
    return {
        f"check {name}, {dtype}{suffix}": functools.partial(_check, case, dtype, kernels)
        for dtype in dtypes
        for name, case in checks(dtype, shrink).items()
    }


def timing_jobs(shrink: int, peaks: dict[str, float], kernels: str = "auto") -> dict[str, Job]:
    # KDA goes last, because flash-linear-attention takes minutes to autotune.
    return {
        name + ", mosaic" * (kernels == "mosaic"): functools.partial(
            _time, name, case, peaks, kernels
        )
        for name, case in reversed(timings(shrink).items())
    }


def _applies(case: Case, kernels: str) -> bool:
    """Returns whether asking for Mosaic GPU gives a program that uses it."""
    if kernels != "mosaic":
        return True
    with in_mode(preferred=kernels):
        program = jax.make_jaxpr(functools.partial(case.run, None))(*jax.eval_shape(case.inputs))
    return "mpmd_map" in str(program)


def _check(case: Case, dtype: str, kernels: str) -> Measure:
    if not _applies(case, kernels):
        return dict
    with in_mode(preferred=kernels):
        error_of = prepare_check(case, None)
    return lambda: {"error": (error := error_of()), "passed": error <= TOLERANCES[dtype]}


def _time(name: str, case: Case, peaks: dict[str, float], kernels: str) -> Measure:
    """Times kvlab's own choice beside XLA and the peers, or Mosaic GPU beside that choice."""
    if not _applies(case, kernels):
        return dict
    make_inputs, compiled = jax.jit(case.inputs).lower().compile(), {}
    choices = (
        {"kvlab": "auto", "xla": "xla"}
        if kernels == "auto"
        else {kernels: kernels, "kvlab": "auto"}
    )
    for contender, choice in choices.items():
        with in_mode(preferred=choice):
            compiled[contender] = case.compiled(None)

    def measure() -> dict[str, Any]:
        inputs = make_inputs()
        work: dict[str, Any] = {x: functools.partial(run, *inputs) for x, run in compiled.items()}
        work |= peers.peers(name, inputs) if kernels == "auto" else {}
        first, *others = work
        results = (peers.as_jax(peers.wait(work[x]())) for x in others)
        errors = {x: relative_error(y, work[first]()) for x, y in zip(others, results, strict=True)}
        return {
            "seconds": time_interleaved(work, wait=peers.wait),
            "memory_floor": case.bytes / peaks["copy_bytes_per_s"],
            "arithmetic_floor": case.flops / peaks["flops_per_s"],
            "differences": errors,
            "passed": all(x <= TOLERANCES["bfloat16"] for x in errors.values()),
            "kernels": device_profile(work[first]) if jax.default_backend() == "gpu" else {},
        }

    return measure
