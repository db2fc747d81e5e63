"""Chooses which implementation of a kernel runs."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax

Implementation = Literal["reference", "xla", "tpu", "gpu"]

_NO_TRITON = "this JAX has no Triton back end (install 'jax<0.12.2' to have it)"

# A JAX context, unlike a global, is part of jit's cache key.
_interpreted = jax.make_user_context(None)


@dataclass(frozen=True)
class Backend:
    name: Implementation
    interpret: bool = False


@contextlib.contextmanager
def interpret(accelerator: Literal["tpu", "gpu"]) -> Iterator[None]:
    """Runs that accelerator's kernels in the Pallas interpreter: slowly, but on any machine."""
    if accelerator not in ("tpu", "gpu"):
        raise ValueError(f"Cannot interpret {accelerator!r}: choose 'tpu' or 'gpu'.")
    if accelerator == "gpu" and not has_triton():
        raise ValueError(f"Cannot interpret the GPU kernels: {_NO_TRITON}.")
    with _interpreted(accelerator):
        yield


@contextlib.contextmanager
def for_installed_libtpu() -> Iterator[None]:
    """For lowering without a TPU, where JAX 0.12.2 writes kernels too new for its own libtpu.

    It looks at libtpu's version only if it believes that it is on a TPU machine.
    """
    if jax.__version_info__ < (0, 12, 2):
        yield
        return
    from unittest import mock

    with mock.patch("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm", True, create=True):
        yield


def choose(implementation: Implementation | None) -> Backend:
    """The named implementation, or for None the best one that can run."""
    if implementation is None:
        for accelerator in ("tpu", "gpu"):
            if _obstacle(accelerator) is None:
                return choose(accelerator)
        return Backend("xla")
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"Unknown implementation {implementation!r}: "
            f"choose one of {get_args(Implementation)}, or None."
        )
    if implementation in ("tpu", "gpu") and (obstacle := _obstacle(implementation)):
        raise ValueError(
            f"The {implementation!r} implementation cannot run: {obstacle}. Use 'xla', or "
            f"interpret it under kvlab.kernels_pallas.interpret({implementation!r})."
        )
    return Backend(implementation, interpret=_interpreted.value == implementation)


def target_platform() -> str:
    """The platform being compiled for. A mesh can name one that this machine lacks."""
    device = _named_device()
    platform = device if isinstance(device, str) else getattr(device, "platform", None)
    platform = platform or jax.default_backend()
    return "gpu" if platform == "cuda" else platform


def target_kind() -> str:
    """Likewise, the device's model, such as "NVIDIA H100 80GB HBM3"."""
    return getattr(_named_device(), "device_kind", None) or jax.local_devices()[0].device_kind


def has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def has_tf32() -> bool:
    return _triton_obstacle() is None


def _named_device() -> Any:
    return jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value


def _obstacle(accelerator: str) -> str | None:
    if _interpreted.value is not None:
        if _interpreted.value == accelerator:
            return None
        return f"the {_interpreted.value} interpreter is on"
    if target_platform() != accelerator:
        return f"the device is a {target_platform()}"
    mesh = jax.sharding.get_abstract_mesh()
    if any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items()):
        return "under a mesh, a Pallas kernel must be called inside jax.shard_map"
    return _triton_obstacle() if accelerator == "gpu" else None


def _triton_obstacle() -> str | None:
    if not has_triton():
        return _NO_TRITON
    for device in jax.local_devices():
        capability = str(getattr(device, "compute_capability", ""))
        major = capability.partition(".")[0]
        if device.platform == "gpu" and not (major.isdigit() and int(major) >= 8):
            return f"it needs an NVIDIA Ampere card or newer, not a {device.device_kind}"
    return None
