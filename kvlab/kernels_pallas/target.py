"""Finds the device that kernels are compiled for, and holds the overrides of how they run.

The device need not be present, since an abstract mesh can name one.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

# For a card that is only named, as when compiling without it. The first match counts.
_COMPUTE_CAPABILITIES = {
    "B200": (10, 0),
    "H100": (9, 0),
    "H200": (9, 0),
    "A100": (8, 0),
    "L4": (8, 9),
    "T4": (7, 5),
    "V100": (7, 0),
}


def target_platform() -> str:
    """Returns the platform being compiled for: "cpu", "gpu" or "tpu"."""
    device = _named_device()
    platform = device if isinstance(device, str) else getattr(device, "platform", None)
    platform = platform or jax.default_backend()
    return "gpu" if platform in ("cuda", "rocm") else platform


def target_kind() -> str:
    """Returns the device's model, such as "NVIDIA H100 80GB HBM3"."""
    return getattr(_named_device(), "device_kind", None) or jax.local_devices()[0].device_kind


def target_device() -> Any:
    """Returns a device of this process that is like the target, or None if it has none."""
    if isinstance(named := _named_device(), jax.Device) and named in jax.local_devices():
        return named
    target = target_platform(), target_kind()
    return next((x for x in jax.local_devices() if (x.platform, x.device_kind) == target), None)


def compute_capability() -> tuple[int, int] | None:
    """Returns an NVIDIA card's (major, minor), and None for any other device."""
    if target_platform() != "gpu":
        return None
    kind = target_kind()
    for device in jax.local_devices():
        if device.device_kind == kind:
            major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
            return (int(major), int(minor)) if major.isdigit() else None  # AMD's is "gfx942"
    return next((x for name, x in _COMPUTE_CAPABILITIES.items() if name in kind), None)


def is_ampere_or_newer() -> bool:
    """Returns whether the target is an NVIDIA GPU with bf16 and TF32 tensor cores."""
    return (compute_capability() or (0, 0)) >= (8, 0)


def default_dtype() -> str:
    """Returns bfloat16, or float32 on hardware that only emulates it (a CPU, a T4, a V100)."""
    emulated = target_platform() == "cpu" or (compute_capability() and not is_ampere_or_newer())
    return "float32" if emulated else "bfloat16"


def _named_device() -> Any:
    return jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value


@dataclass(frozen=True)
class KernelMode:
    """How this thread chooses and runs kernels."""

    interpreted: str | None = None  # the accelerator whose kernels run in Pallas's interpreter
    preferred: str | None = None  # overrides KVLAB_KERNELS
    checked: bool = True  # whether a kernel is compared with XLA at first use
    probed: str | None = None  # the back end under such a check, which then takes every call
    blocks: Any = None  # overrides the device's block sizes


_mode = jax.make_user_context(KernelMode())  # unlike a global, it is part of jit's cache key


def current_mode() -> KernelMode:
    return _mode.value


@contextlib.contextmanager
def in_mode(mode: KernelMode | None = None, **changes: Any) -> Iterator[None]:
    """Applies the changes to `mode`, or to the current mode, within a context."""
    with _mode(replace(mode or current_mode(), **changes)):
        yield


def is_interpreting() -> bool:
    return current_mode().interpreted is not None


def why_no_kernels(accelerator: str) -> str | None:
    """Returns why no kernel for a "tpu" or a "gpu" can run here, or None."""
    if on := current_mode().interpreted:
        return None if on == accelerator else f"the {on} interpreter is on"
    if target_platform() != accelerator:
        return f"the device is a {target_platform()}"
    mesh = jax.sharding.get_abstract_mesh()
    if split := [x for x, size in mesh.shape.items() if size > 1 and x not in mesh.manual_axes]:
        return f"a kernel must be called inside a jax.shard_map over the mesh axis {split[0]!r}"
    if accelerator == "gpu" and not is_ampere_or_newer():
        return f"the kernels need an NVIDIA Ampere card or newer, not a {target_kind()}"
    return None
