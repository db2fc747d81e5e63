"""Compares a kernel with XLA before it first serves a class of call, and remembers the verdict."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import Any, TypeVar

import jax

from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.kernels_pallas import verdicts
from kvlab.kernels_pallas.blocks import gpu_blocks, on_chip_advice, tpu_blocks
from kvlab.kernels_pallas.checks import TOLERANCES, Probe, relative_error
from kvlab.kernels_pallas.target import KernelMode, current_mode, in_mode, target_device
from kvlab.kernels_pallas.verdicts import Verdict
from kvlab.parallel.votes import first_objection

_Result = TypeVar("_Result")
_one_at_a_time = threading.RLock()  # or a kernel that ends the process would get others blamed
_failures: dict[tuple[str, str], str | None] = {}  # on this host, by cache folder and check
_TIMEOUT_S = 600  # after which a kernel, or its compiler, has hung
_renewals = 0  # after each, the hosts vote again


def is_checking() -> bool:
    """Returns whether kernels are checked: not within a check, nor for a device that is absent."""
    return current_mode().checked and target_device() is not None


def failure_of(probe: Probe, backend: str, implementation: str, gradient: bool) -> str | None:
    """Returns what is wrong with this back end on the probe's class of call, on any host."""
    check = _pending(probe, backend, implementation, gradient)
    with _one_at_a_time:
        if (key := (str(files.cache_folder()), check.key)) not in _failures:
            _failures[key] = (verdicts.find(check) or _run(check, probe)).failure
        failure = _failures[key]
    # Outside the lock, as the hosts' threads may come to their checks in different orders.
    return first_objection(f"{_renewals}-{replace(check, blocks='').key}", failure)


@contextlib.contextmanager
def renewing() -> Iterator[None]:
    """Runs every stored check again. New ones, within the context, are part of the renewal.

    If a kernel ends the process meanwhile, the next renewal keeps that verdict and goes on.
    """
    global _renewals
    _renewals += 1
    unfinished = verdicts.folder() / "renewing"
    outdated = [] if unfinished.exists() else verdicts.stored()
    if outdated:
        verdicts.clear()
        jax.clear_caches()  # whose programs hold the earlier choices
    _failures.clear()
    with contextlib.suppress(KvlabError):
        files.write_text(unfinished, "")
    try:
        probes = {x.operation: x for x in Probe.__subclasses__()}
        for old in outdated:
            # After a kernel's fault, a GPU fails XLA too. First use then makes the other checks.
            interpreted = old.implementation if old.interpreted else None
            with in_mode(interpreted=interpreted), contextlib.suppress(jax.errors.JaxRuntimeError):
                probe = probes[old.operation](**old.call)
                _run(_pending(probe, old.backend, old.implementation, old.gradient), probe)
        yield
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _pending(probe: Probe, backend: str, implementation: str, gradient: bool) -> Verdict:
    """Returns the verdict that describes a check, without its result."""
    interpreted = current_mode().interpreted is not None
    blocks = files.digest(repr(_blocks(implementation)))
    return Verdict(
        probe.operation, backend, implementation, interpreted, gradient, asdict(probe), blocks
    )


def _blocks(implementation: str) -> Any:
    return tpu_blocks() if implementation == "tpu" else gpu_blocks()


def _run(check: Verdict, probe: Probe) -> Verdict:
    """Runs the check, and stores its verdict. A failure of XLA's half is raised."""
    started, blocks = time.monotonic(), probe.blocks(_blocks(check.implementation))
    mode = KernelMode(current_mode().interpreted, checked=False, blocks=blocks)
    expected = _untraced(mode, lambda: probe.lowered(check.backend, check.gradient, "xla")())

    def measure() -> float:
        return relative_error(probe.lowered(check.backend, check.gradient)(), expected)

    try:
        with verdicts.running(check):
            error = _untraced(mode, measure, _TIMEOUT_S)
    except TimeoutError:
        verdict = replace(check, failure=f"it did not finish in {_TIMEOUT_S} s")
    except Exception as raised:
        verdict = replace(check, failure=f"it raised {raised!r:.400}")
        if "RESOURCE_EXHAUSTED" in str(raised) and not on_chip_advice(raised):
            return verdict  # the device was full, which it may not be in the next run
    else:
        limit = TOLERANCES.get(probe.dtype, TOLERANCES["bfloat16"])
        result = "its result or gradient" if check.gradient else "its result"
        if math.isfinite(error):
            differs = f"{result} differs from XLA's by {error:.2g}, where {limit:g} is allowed"
            verdict = replace(check, error=error, failure=differs if error > limit else None)
        else:
            verdict = replace(check, failure=f"{result} is not finite")
    verdicts.store(replace(verdict, seconds=round(time.monotonic() - started, 1)))
    return verdict


def _untraced(
    mode: KernelMode, function: Callable[[], _Result], timeout: float | None = None
) -> _Result:
    """Calls the function in a new thread, where the caller's traces and mesh do not apply."""
    outcome, device = Future[_Result](), target_device()

    def work() -> None:
        try:
            with jax.default_device(device), jax.transfer_guard("allow"), in_mode(mode):
                outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    if mode.interpreted:  # the interpreter holds one kernel's memory at a time
        jax.effects_barrier()
    threading.Thread(target=work, daemon=True).start()  # so that Ctrl-C need not wait for it
    return outcome.result(timeout)
