"""Chooses the back end that runs a call of an operation.

A call takes the first of its operation's back ends that supports the device, the installed JAX and
the call's own shapes, and that passes its check at first use.

An operation's package has a module for each back end, which is imported only when it is needed,
because not every JAX has them all. A TPU's is `tpu`, and the plain form is `xla.reference`. If a
module defines `unsupported(*call)`, that returns why it cannot take a call, or None.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal, get_args

import jax

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.blocks import gpu_blocks
from kvlab.kernels_pallas.checks import Probe
from kvlab.kernels_pallas.first_use import failure_of, is_checking
from kvlab.kernels_pallas.target import current_mode, in_mode, target_platform, why_no_kernels

Implementation = Literal["reference", "xla", "tpu", "gpu"]

FORCE_VARIABLE = "KVLAB_KERNELS"
_ACCELERATORS = ("tpu", "gpu")
_TPU_BACKENDS = ("pallas", "splash", "megablox")
_GPU_BACKENDS = ("cudnn", "triton", "mosaic")
_NO_TRITON = "this JAX has no Triton back end (install 'jax<0.12.2' to have it)"
_reported: set[tuple[str, str]] = set()  # operations, with a failed back end or another cause
_log = logging.getLogger("kvlab")


@dataclass(frozen=True)
class Choice:
    """A back end of an operation, such as its Triton kernel, and why it was chosen."""

    package: str  # the operation's
    backend: str
    reason: str = field(default="", compare=False)
    interpret: bool = False

    @property
    def implementation(self) -> str:
        """The value of `implementation=` that admits the back end."""
        if self.backend in _TPU_BACKENDS:
            return "tpu"
        return "gpu" if self.backend in _GPU_BACKENDS else self.backend

    @property
    def is_kernel(self) -> bool:
        return self.implementation in _ACCELERATORS

    def function(self, name: str) -> Callable[..., Any]:
        """Returns the back end's function of this name, with `interpret` bound for a kernel."""
        function = getattr(self._module(), "reference" if self.backend == "reference" else name)
        return functools.partial(function, interpret=self.interpret) if self.is_kernel else function

    def unsupported(self, *call: Any) -> str | None:
        """Returns why the back end cannot run the call on the target device, or None."""
        if not self.is_kernel:
            return None
        if reason := why_no_kernels(self.implementation):
            return reason
        if self.backend == "triton" and not has_triton():
            return _NO_TRITON
        if self.backend == "mosaic" and not has_mosaic():
            return "Mosaic GPU needs JAX 0.11 or newer, and absl-py"
        return getattr(self._module(), "unsupported", lambda *_: None)(*call)

    def _module(self) -> ModuleType:
        name = {"tpu": "tpu", "reference": "xla"}.get(self.implementation, self.backend)
        return importlib.import_module(f"{self.package}.{name}")


@dataclass(frozen=True)
class Operation:
    """A kernel operation, and the back ends that implement it."""

    name: str
    package: str
    kernels: tuple[str, ...]  # its back ends for accelerators, best first

    def choose(
        self,
        implementation: Implementation | None,
        *call: Any,
        probe: Probe | None = None,
        gradient: bool = False,
    ) -> Choice:
        """Returns the first back end that supports the call, and that passes on its `probe`.

        A named implementation that cannot run raises. With None, a fallback from an accelerator's
        kernels to XLA is logged once for each reason.
        """
        if implementation not in (None, *get_args(Implementation)):
            raise KvlabError(
                f"Unknown implementation {implementation!r}: "
                f"choose one of {get_args(Implementation)}, or None."
            )
        mode, xla = current_mode(), functools.partial(Choice, self.package, "xla")
        if mode.probed:
            return Choice(self.package, mode.probed, interpret=bool(mode.interpreted))
        if implementation is None and _preference() == "xla":
            return xla(f"{FORCE_VARIABLE}=xla is set")
        wanted = implementation or mode.interpreted or target_platform()
        every = (Choice(self.package, x) for x in (*self.kernels, "xla", "reference"))
        if not (choices := [x for x in every if x.implementation == wanted]):
            return xla(f"a {wanted.upper()} has no kernels of its own")
        if wanted == "gpu" and self._prefers_mosaic():
            choices.sort(key=lambda x: x.backend != "mosaic")
        reasons: dict[str, str] = {}
        failures: dict[str, str] = {}
        for choice in choices:
            reason = choice.unsupported(*call)
            if reason is None and (failure := self._failure(choice, probe, gradient)):
                reason = failures[choice.backend] = failure
            if reason is None:
                self._report(failures, choice.backend)
                passed_over = "".join(f"; not {x}, since {why}" for x, why in reasons.items())
                reason = f"{choice.backend} supports this call on this device{passed_over}"
                return replace(choice, reason=reason, interpret=mode.interpreted == wanted)
            reasons[choice.backend] = reason
        reason = ", and ".join(dict.fromkeys(reasons.values()))
        if implementation is not None:
            elsewhere = target_platform() != wanted and not mode.interpreted
            interpreter = f", or interpret it under kvlab.kernels_pallas.interpret({wanted!r})"
            raise KvlabError(
                f"The {wanted!r} implementation of {self.name} cannot run: {reason}. "
                f"Use 'xla'{interpreter if elsewhere else ''}."
            )
        self._report(failures, "XLA")
        if not failures and (self.name, reason) not in _reported:
            _reported.add((self.name, reason))
            _log.warning("%s falls back from its kernel to XLA, since %s.", self.name, reason)
        return xla(reason)

    def require_arrays(self, *required: Any, optional: tuple[Any, ...] = ()) -> None:
        for x in (*required, *(x for x in optional if x is not None)):
            if not hasattr(x, "shape"):
                raise KvlabError(f"{self.name} takes JAX or NumPy arrays, not {type(x).__name__}.")

    def _failure(self, choice: Choice, probe: Probe | None, gradient: bool) -> str | None:
        """Returns how the back end failed its check, or raises if the user asked for it by name."""
        if probe is None or not choice.is_kernel or not is_checking():
            return None
        if not (cause := failure_of(probe, choice.backend, choice.implementation, gradient)):
            return None
        failure = f"its {choice.backend} kernel failed a check against XLA: {cause}"
        if choice.backend == _preference():
            raise KvlabError(
                f"{self.name} cannot run, since {failure}. Unset {FORCE_VARIABLE}, so that another "
                "back end may serve."
            )
        return failure

    def _report(self, failures: Mapping[str, str], serving: str) -> None:
        if new := [why for name, why in failures.items() if (self.name, name) not in _reported]:
            _reported.update((self.name, name) for name in failures)
            _log.warning(
                "%s falls back to %s, since %s. Results stay right, but may come more slowly. "
                "`kvlab devices --check` tries again; please report its output.",
                *(self.name, serving, ", and ".join(new)),
            )

    def _prefers_mosaic(self) -> bool:
        stated = _preference()
        return stated == "mosaic" or (stated == "auto" and self.name in gpu_blocks().mosaic_first)


def run_differentiable(
    choose: Callable[..., tuple[Choice, ...]], run: Callable[..., Any], *inputs: Any
) -> Any:
    """Calls run(*choices, *inputs), with the choices of choose(is_differentiated, *inputs).

    So a backward kernel is checked only if it is used, and its failure costs inference nothing.
    """
    choices, mode = choose(False, *inputs), current_mode()
    if not (any(x.is_kernel for x in choices) and is_checking()):
        return run(*choices, *inputs)

    @jax.custom_vjp
    def call(*inputs: Any) -> Any:
        return run(*choices, *inputs)

    def forward(*inputs: Any) -> tuple[Any, Any]:
        with in_mode(mode):  # JAX may call this after the caller's context has ended
            return jax.vjp(functools.partial(run, *choose(True, *inputs)), *inputs)

    call.defvjp(forward, lambda pull_back, cotangents: pull_back(cotangents))
    return call(*inputs)


@contextlib.contextmanager
def interpret(accelerator: Literal["tpu", "gpu"], check: bool = False) -> Iterator[None]:
    """Runs an accelerator's kernels in the Pallas interpreter: slowly, but on any machine.

    With `check`, each is first compared with XLA on a small call, as it is on a real device.
    """
    if accelerator not in _ACCELERATORS:
        raise KvlabError(f"Cannot interpret {accelerator!r}: choose 'tpu' or 'gpu'.")
    if accelerator == "gpu" and not (has_triton() or has_mosaic()):
        raise KvlabError(f"Cannot interpret the GPU kernels: {_NO_TRITON}.")
    with in_mode(interpreted=accelerator, checked=check):
        yield


def has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def has_mosaic() -> bool:
    return jax.__version_info__ >= (0, 11) and importlib.util.find_spec("absl") is not None


@contextlib.contextmanager
def for_installed_libtpu() -> Iterator[None]:
    """Lowers TPU kernels for the installed libtpu on a machine that has no TPU.

    JAX 0.12.2 checks libtpu's version only on a TPU machine, and elsewhere emits kernels that are
    too new for it.
    """
    if jax.__version_info__ < (0, 12, 2):
        yield
        return
    from unittest import mock

    with mock.patch("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm", True, create=True):
        yield


def _preference() -> str:
    value = current_mode().preferred or os.environ.get(FORCE_VARIABLE) or "auto"
    if value.lower() not in ("auto", "xla", "triton", "mosaic"):
        raise KvlabError(f"{FORCE_VARIABLE} must be auto, xla, triton or mosaic, not {value!r}.")
    return value.lower()
