"""The settings that a `with` block gives the kernels, such as running them in an interpreter."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax


@dataclass(frozen=True)
class Mode:
    """How this thread chooses and runs kernels."""

    interpreted: str | None = None  # the accelerator whose kernels run in Pallas's interpreter
    preferred: str | None = None  # overrides KVLAB_KERNELS
    checked: bool = True  # whether a kernel is compared with XLA at first use
    probed: str | None = None  # the back end under such a check, which then takes every call
    blocks: Any = None  # overrides the device's block sizes


_mode = jax.make_user_context(Mode())  # unlike a global, it is part of jit's cache key


def current_mode() -> Mode:
    return _mode.value


@contextlib.contextmanager
def in_mode(mode: Mode | None = None, **changes: Any) -> Iterator[None]:
    """Applies the changes to `mode`, or to the current mode, within a context."""
    with _mode(replace(mode or current_mode(), **changes)):
        yield
