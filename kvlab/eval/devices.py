"""`devices`: what JAX sees, which implementation each operation gets, and how it was checked."""

import importlib.metadata
import math
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from kvlab.kernels_pallas import cases, first_use, verdicts
from kvlab.kernels_pallas.backend import Choice, Operation, is_interpreting
from kvlab.kernels_pallas.cases import prepare_check
from kvlab.kernels_pallas.causal import api as causal
from kvlab.kernels_pallas.checks import TOLERANCES
from kvlab.kernels_pallas.decode import api as decode
from kvlab.kernels_pallas.delta_rule import api as delta_rule
from kvlab.kernels_pallas.grouped import api as grouped
from kvlab.kernels_pallas.mode import in_mode
from kvlab.kernels_pallas.target import default_dtype, target_kind, target_platform
from kvlab.kernels_pallas.verdicts import Verdict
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
    platform: str
    device_kind: str
    device_count: int
    dtype: str  # that a model takes here by default
    jax: str
    versions: dict[str, str]
    operations: dict[str, OperationStatus]
    verdicts: list[Verdict]  # stored by the checks at first use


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
        status = OperationStatus(choice.implementation, choice.backend.name, choice.reason)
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


def _choices(dtype: str, failed: list[Verdict]) -> dict[str, Choice]:
    """Returns each operation's back end, among those that have failed no check."""

    def choose(operation: Operation, *call: Any) -> Choice:
        names = {x.backend for x in failed if x.operation == operation.name}
        others = tuple(x for x in operation.backends if x.name not in names)
        choice = replace(operation, backends=others).choose(None, *call)
        reason = f"it serves the calls on which {' and '.join(sorted(names))} failed a check"
        return replace(choice, reason=reason) if names else choice

    qkv = jax.eval_shape(cases.causal(1, 1024, 8, 1, dtype=dtype).inputs)[:3]
    cache = jax.eval_shape(cases.decode("gqa", 1, 1024, 8, 2, dtype=dtype).inputs)[:2]
    plain, packed = (choose(causal.OPERATION, *qkv, x) for x in (False, True))
    if packed != plain:
        plain = replace(plain, reason=f"{plain.reason}; packed rows take {packed.backend.name}")
    return {
        "causal_attention": plain,
        "decode_attention": choose(decode.OPERATION, *cache),
        "gated_delta_rule": choose(delta_rule.OPERATION, *qkv),
        "grouped_matmul": choose(grouped.OPERATION),
    }


def _samples(dtype: str) -> dict[str, dict[str, cases.Case]]:
    """Returns, by operation, a case of each kind of call that models make."""

    def attention(time: int, documents: int, **features: Any) -> cases.Case:
        return cases.causal(1, time, 2, documents, **{"dtype": dtype, **features}).with_backward()

    def step(form: str, size: int, **features: Any) -> cases.Case:
        return cases.decode(form, 3, 1100, 6, size, True, dtype, ragged=True, **features)

    samples = {
        "causal_attention": {
            "one document": attention(256, 1),
            "a sliding window": attention(256, 1, window=100),
            "packed, after a past, with sinks": attention(600, 3, ragged=True, has_sinks=True),
            "MLA's wider keys": attention(256, 2, key=192),
        },
        "decode_attention": {
            "GQA": step("gqa", 3),
            "MLA": step("mla", 128),
            "LRKV": step("factored", 46),
            "LRKV with rebuilt keys": step("rebuilt", 46),
            "int8 slots": step("gqa", 3, bits=8),
            "int4 slots": step("mla", 128, bits=4, labels=1),
            "budgets by head": step("gqa", 1, labels=3),
            "int8 slots with budgets by head": step("gqa", 1, bits=8, labels=3),
        },
        "gated_delta_rule": {
            "KDA": cases.delta_rule(1, 150, 2, True, dtype, ragged=True).with_backward(),
            "KDA step": cases.delta_rule(1, 1, 2, True, dtype),
            "Gated DeltaNet": cases.delta_rule(1, 150, 2, False, dtype, True).with_backward(),
            "Gated DeltaNet step": cases.delta_rule(1, 1, 2, False, dtype),
        },
        "grouped_matmul": {"experts": cases.grouped(300, 5, 200, 300, dtype).with_backward()},
    }
    if target_platform() == "tpu":  # which rounds float32 to bf16 unless a kernel asks it not to
        samples[_FLOAT32_ATTENTION] = {"one document": attention(256, 1, dtype="float32")}
    return samples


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
        checks = jax.tree.map(lambda case: attempt(prepare_check, case, None), _samples(dtype))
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
