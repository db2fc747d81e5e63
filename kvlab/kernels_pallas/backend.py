"""Chooses the back end that runs a call of an operation.

Each operation lists its back ends, best first. A call takes the first one that supports the
device, the installed JAX and the call's own shapes, and that passes its check at first use.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, get_args

import jax

from kvlab.errors import KvlabError
from kvlab.kernels_pallas.blocks import gpu_blocks
from kvlab.kernels_pallas.first_use import failure_of, is_checking
from kvlab.kernels_pallas.mode import current_mode, in_mode
from kvlab.kernels_pallas.probe import Probe
from kvlab.kernels_pallas.target import is_ampere_or_newer, target_kind, target_platform

Implementation = Literal["reference", "xla", "tpu", "gpu"]

FORCE_VARIABLE = "KVLAB_KERNELS"
_ACCELERATORS = ("tpu", "gpu")
_NO_TRITON = "this JAX has no Triton back end (install 'jax<0.12.2' to have it)"
_reported: set[tuple[str, str]] = set()  # the operations and back ends whose failure was logged


@dataclass(frozen=True)
class Backend:
    """One implementation of an operation, such as its Triton kernel.

    Its module is imported only when it is needed, because not every JAX has every Pallas back end.
    If the module defines `unsupported(*call)`, that returns why it cannot take a call, or None.
    """

    name: str
    implementation: Implementation  # the value of `implementation=` that admits it
    module_name: str  # within kvlab.kernels_pallas

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"{__package__}.{self.module_name}")

    def unsupported(self, *call: Any) -> str | None:
        """Returns why this back end cannot run the call on the target device, or None."""
        if self.implementation not in _ACCELERATORS:
            return None
        if reason := _wrong_device(self.implementation):
            return reason
        if self.name == "triton" and not has_triton():
            return _NO_TRITON
        if self.name == "mosaic" and not has_mosaic():
            return "Mosaic GPU needs JAX 0.11 or newer, and absl-py"
        return getattr(self.module, "unsupported", lambda *_: None)(*call)


@dataclass(frozen=True)
class Choice:
    """The back end for a call, and why it was chosen."""

    backend: Backend
    reason: str = field(compare=False)
    interpret: bool = False

    @property
    def implementation(self) -> Implementation:
        return self.backend.implementation

    def function(self, name: str) -> Callable[..., Any]:
        """Returns a function of the back end's module, with `interpret` bound for a kernel."""
        function = getattr(self.backend.module, name)
        if self.implementation in _ACCELERATORS:
            return functools.partial(function, interpret=self.interpret)
        return function


@dataclass(frozen=True)
class Operation:
    """A kernel operation, and the back ends that implement it."""

    name: str
    backends: tuple[Backend, ...]  # best first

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
        mode = current_mode()
        if mode.probed == "xla":
            return self._xla("a kernel is being compared with it")
        if implementation is None and not mode.probed and _preference() == "xla":
            return self._xla(f"{FORCE_VARIABLE}=xla is set")
        wanted = implementation or mode.interpreted or target_platform()
        backends = [x for x in self.backends if x.implementation == wanted]
        if mode.probed:
            return Choice(next(x for x in backends if x.name == mode.probed), "", is_interpreting())
        if not backends:
            return self._xla(f"a {wanted.upper()} has no kernels of its own")
        if wanted == "gpu" and self._prefers_mosaic():
            backends.sort(key=lambda x: x.name != "mosaic")
        reasons: dict[str, str] = {}
        failures: dict[str, str] = {}
        for backend in backends:
            reason = backend.unsupported(*call)
            if reason is None and (failure := self._failure(backend, probe, gradient)):
                reason = failures[backend.name] = failure
            if reason is None:
                self._report(failures, backend.name)
                passed_over = "".join(f"; not {x}, since {why}" for x, why in reasons.items())
                reason = f"{backend.name} supports this call on this device{passed_over}"
                return Choice(backend, reason, mode.interpreted == wanted)
            reasons[backend.name] = reason
        reason = ", and ".join(dict.fromkeys(reasons.values()))
        if implementation is not None:
            elsewhere = target_platform() != wanted and not is_interpreting()
            interpreter = f", or interpret it under kvlab.kernels_pallas.interpret({wanted!r})"
            raise KvlabError(
                f"The {wanted!r} implementation of {self.name} cannot run: {reason}. "
                f"Use 'xla'{interpreter if elsewhere else ''}."
            )
        if failures:
            self._report(failures, "XLA")
        else:
            _warn_of_fallback(self.name, reason)
        return self._xla(reason)

    def _failure(self, backend: Backend, probe: Probe | None, gradient: bool) -> str | None:
        """Returns how the back end failed its check, or raises if the user asked for it by name."""
        if probe is None or backend.implementation not in _ACCELERATORS or not is_checking():
            return None
        if not (cause := failure_of(probe, backend.name, backend.implementation, gradient)):
            return None
        failure = f"its {backend.name} kernel failed a check against XLA: {cause}"
        if backend.name == _preference():
            raise KvlabError(
                f"{self.name} cannot run, since {failure}. Unset {FORCE_VARIABLE}, so that another "
                "back end may serve."
            )
        return failure

    def _report(self, failures: Mapping[str, str], serving: str) -> None:
        if new := [why for name, why in failures.items() if (self.name, name) not in _reported]:
            _reported.update((self.name, name) for name in failures)
            logging.getLogger("kvlab").warning(
                "%s falls back to %s, since %s. Results stay right, but may come more slowly. "
                "`kvlab devices --check` tries again; please report its output.",
                *(self.name, serving, ", and ".join(new)),
            )

    def _prefers_mosaic(self) -> bool:
        stated = _preference()
        return stated == "mosaic" or (stated == "auto" and self.name in gpu_blocks().mosaic_first)

    def _xla(self, reason: str) -> Choice:
        return Choice(next(x for x in self.backends if x.implementation == "xla"), reason)


def run_differentiable(
    choose: Callable[..., tuple[Choice, ...]], run: Callable[..., Any], *inputs: Any
) -> Any:
    """Returns run(*choose(False, *inputs), *inputs), and chooses with True under a gradient.

    So a backward kernel is checked only if it is used, and its failure costs inference nothing.
    """
    choices, mode = choose(False, *inputs), current_mode()
    if not (any(x.implementation in _ACCELERATORS for x in choices) and is_checking()):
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


@contextlib.contextmanager
def preferring(kernels: str) -> Iterator[None]:
    """Does within a context what KVLAB_KERNELS does for a process."""
    with in_mode(preferred=kernels):
        yield


def is_interpreting() -> bool:
    return current_mode().interpreted is not None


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


def _wrong_device(accelerator: str) -> str | None:
    if is_interpreting():
        on = current_mode().interpreted
        return None if on == accelerator else f"the {on} interpreter is on"
    if target_platform() != accelerator:
        return f"the device is a {target_platform()}"
    mesh = jax.sharding.get_abstract_mesh()
    if split := [x for x, size in mesh.shape.items() if size > 1 and x not in mesh.manual_axes]:
        return f"a kernel must be called inside a jax.shard_map over the mesh axis {split[0]!r}"
    if accelerator == "gpu" and not is_ampere_or_newer():
        return f"the kernels need an NVIDIA Ampere card or newer, not a {target_kind()}"
    return None


@functools.cache
def _warn_of_fallback(operation: str, reason: str) -> None:
    logging.getLogger("kvlab").warning(
        "%s falls back from its kernel to XLA, since %s.", operation, reason
    )
