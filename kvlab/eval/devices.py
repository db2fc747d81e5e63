"""`devices`: what JAX sees, which implementation each operation gets, and how it was checked."""

import functools
import importlib.metadata
import math
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from kvlab.kernels_pallas import first_use, verdicts
from kvlab.kernels_pallas.backend import Choice, Operation
from kvlab.kernels_pallas.causal import api as causal
from kvlab.kernels_pallas.checks import TOLERANCES, Probe, relative_error
from kvlab.kernels_pallas.decode import api as decode
from kvlab.kernels_pallas.delta_rule import api as delta_rule
from kvlab.kernels_pallas.grouped import api as grouped
from kvlab.kernels_pallas.target import (
    default_dtype,
    in_mode,
    is_interpreting,
    target_kind,
    target_platform,
)
from kvlab.report import display

_FLOAT32_ATTENTION = "causal_attention in float32"
_PACKAGES = re.compile(r"kvlab|jaxlib|flax|optax|orbax.checkpoint|libtpu.*|jax.(cuda|rocm).*plugin")


@dataclass(frozen=True)
class OperationStatus:
    """The back end that an operation gets, and with `check` whether all its cases passed."""

    implementation: str  # as `implementation=` names it
    backend: str
    reason: str
    passed: bool | None = None  # None without `check`
    error: float | None = None  # the largest relative RMS error of an output or gradient
    failure: str | None = None
    cases: list[str] = field(default_factory=list)  # the kinds of call that `check` ran


@dataclass(frozen=True)
class Devices(display.Shown):
    """The result of `devices`: the hardware, the versions and each operation's back end."""

    platform: str
    device_kind: str
    device_count: int
    dtype: str  # that a model takes here by default
    jax: str
    versions: dict[str, str]
    operations: dict[str, OperationStatus]
    verdicts: list[verdicts.Verdict]  # stored by the checks at first use


def devices(*, check: bool = False) -> Devices:
    """Reports the platform, the versions, and the implementation that each operation gets.

    The choice is for a typical call: heads of 128, in the device's default dtype.

    Args:
        check: Also renews the stored verdicts, and runs each kind of call that models make
            against its reference, forward and backward.
    """
    dtype = default_dtype()
    errors = _errors(dtype) if check else {}
    stored = verdicts.stored()
    failed = [x for x in stored if x.failure and x.interpreted == is_interpreting()]
    choices = _choices(dtype, failed)
    if _FLOAT32_ATTENTION in errors:
        choices[_FLOAT32_ATTENTION] = choices["causal_attention"]
    operations = {}
    for name, choice in choices.items():
        status = OperationStatus(choice.implementation, choice.backend, choice.reason)
        limit = TOLERANCES["float32" if name == _FLOAT32_ATTENTION else dtype]
        failures = [f"{x.backend}: {x.failure}" for x in failed if x.operation == name]
        operations[name] = _judged(status, errors[name], limit, failures) if check else status
    installed = {x.name: x.version for x in importlib.metadata.distributions() if x.name}
    versions = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    return Devices(
        platform=target_platform(),
        device_kind=target_kind(),
        device_count=jax.device_count(),
        dtype=dtype,
        jax=jax.__version__,
        versions={"python": platform.python_version(), **versions},
        operations=operations,
        verdicts=stored,
    )


def _choices(dtype: str, failed: list[verdicts.Verdict]) -> dict[str, Choice]:
    """Returns each operation's back end, among those that have failed no check."""

    def choose(operation: Operation, *call: Any) -> Choice:
        names = {x.backend for x in failed if x.operation == operation.name}
        others = tuple(x for x in operation.kernels if x not in names)
        choice = replace(operation, kernels=others).choose(None, *call)
        reason = f"it serves the calls on which {' and '.join(sorted(names))} failed a check"
        return replace(choice, reason=reason) if names else choice

    qkv = [jax.ShapeDtypeStruct((1, 1024, 8, 128), dtype)] * 3
    cache = _cases(dtype)["decode_attention"]["GQA"].inputs(np.random.default_rng(0))[:2]
    plain, packed = (choose(causal.OPERATION, *qkv, x) for x in (False, True))
    if packed != plain:
        plain = replace(plain, reason=f"{plain.reason}; packed rows take {packed.backend}")
    return {
        "causal_attention": plain,
        "decode_attention": choose(decode.OPERATION, *cache),
        "gated_delta_rule": choose(delta_rule.OPERATION, *qkv),
        "grouped_matmul": choose(grouped.OPERATION),
    }


def _cases(dtype: str) -> dict[str, dict[str, Probe]]:
    """Returns, by operation, a probe of each kind of call that models make."""
    plain = causal.CausalProbe(dtype, 256, heads=2, groups=2, key=128, value=128, is_packed=False)
    packed = replace(plain, time=550, groups=1, has_past=True, has_sinks=True, is_packed=True)
    linear = functools.partial(delta_rule.DeltaRuleProbe, dtype, heads=2, key=128, value=128)

    def step(*sizes: tuple[int, int], bits: int | None = None, **features: Any) -> Probe:
        stored = "bfloat16" if bits else dtype
        parts = tuple(decode.PartType(*size, stored, bits, bits == 4) for size in sizes)
        return replace(decode.DecodeProbe(dtype, 6, 1100, parts, parts), **features)

    cases: dict[str, dict[str, Probe]] = {
        "causal_attention": {
            "one document": plain,
            "a sliding window": replace(plain, has_window=True),
            "packed, after a past, with sinks": packed,
            "MLA's wider keys": replace(plain, key=192, is_packed=True),
        },
        "decode_attention": {
            "GQA": step((3, 128)),
            "MLA": step((1, 128), (1, 64), values=None),
            "LRKV": step((1, 128), (6, 46)),
            "LRKV with rebuilt keys": step((1, 128), (6, 46), rebuilds_keys=True),
            "int8 slots": step((3, 128), bits=8),
            "int4 slots": step((1, 128), (1, 64), bits=4, values=None, mask_groups=1),
            "budgets by head": step((1, 128), pool_alignment=16),
            "int8 slots with budgets by head": step((1, 128), bits=8, pool_alignment=16),
        },
        "gated_delta_rule": {
            "KDA": linear(150, decays_by_channel=True),
            "KDA step": linear(1, decays_by_channel=True),
            "Gated DeltaNet": linear(150, decays_by_channel=False),
            "Gated DeltaNet step": linear(1, decays_by_channel=False),
        },
        "grouped_matmul": {"experts": grouped.GroupedProbe(dtype, dtype, 300, 200, 300)},
    }
    if target_platform() == "tpu":  # which rounds float32 to bf16 unless a kernel asks it not to
        cases[_FLOAT32_ATTENTION] = {"one document": replace(plain, dtype="float32")}
    return cases


def _prepared(case: Probe) -> Callable[[], float]:
    """Traces a case and its reference, and returns a function that measures the error."""
    is_step = isinstance(case, decode.DecodeProbe) or getattr(case, "time", None) == 1
    found, expected = (case.lowered(None, not is_step, x) for x in ("", "reference"))
    return lambda: relative_error(found(), expected())


def _errors(dtype: str) -> dict[str, dict[str, float | Exception]]:
    """Returns each case's error against its reference, or what it raised."""

    def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # a kernel that raises is a result, like one that is wrong
            return error

    def measure(check: Callable[[], float] | Exception) -> float | Exception:
        return check if isinstance(check, Exception) else attempt(check)

    with first_use.renewing(), in_mode(checked=True):  # tracing a case checks its kernel
        checks = jax.tree.map(lambda case: attempt(_prepared, case), _cases(dtype))
    flat, structure = jax.tree.flatten(checks)
    # Compiling takes most of the time, so the cases compile side by side.
    with ThreadPoolExecutor(1 if is_interpreting() else None) as pool:
        return jax.tree.unflatten(structure, pool.map(measure, flat))


def _judged(
    status: OperationStatus, errors: dict[str, float | Exception], limit: float, failures: list[str]
) -> OperationStatus:
    """Adds the cases' results to the `failures` of the checks at first use."""
    finite, failures = [], list(dict.fromkeys(failures))
    for case, error in errors.items():
        if isinstance(error, Exception):
            failures.append(f"{case}: {error!r:.500}")
        elif not math.isfinite(error):
            failures.append(f"{case}: its result is not finite")
        else:
            finite.append(error)
            failures += [f"{case}: its error is over {limit:g}"] * (error > limit)
    worst, failure = max(finite, default=None), "; ".join(failures) or None
    return replace(status, passed=not failures, error=worst, failure=failure, cases=list(errors))
