"""Counts a TPU kernel's on-chip vector memory (VMEM), so that its blocks can be chosen to fit."""

import math
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from kvlab.kernels_pallas.padding import round_up
from kvlab.kernels_pallas.target import target_kind

LANES = 128
TOO_WIDE = "its smallest block does not fit this TPU's on-chip memory (VMEM)"
Size = TypeVar("Size")


def vmem_limit() -> int:
    """Returns the bytes that the compiler allows one kernel by default, whatever the chip has."""
    return (32 if re.match("TPU ?(v6|7)", target_kind()) else 16) << 20


def tiled_bytes(*shape: int, itemsize: int = 4) -> int:
    """Returns an array's bytes in VMEM, which pads its last two axes to tiles of 4 KiB."""
    *leading, rows, columns = shape
    return math.prod(leading) * round_up(rows * itemsize, 32) * round_up(columns, LANES)


def first_fitting(sizes: Iterable[Size], bytes_for: Callable[[Size], int]) -> Size | None:
    """Returns the first block size whose kernel fits VMEM, or None if none does."""
    return next((size for size in sizes if bytes_for(size) <= vmem_limit()), None)


def halvings(size: int, smallest: int = LANES) -> list[int]:
    """Returns size, size / 2, and so on, down to `smallest`."""
    return [size, *(size >> n for n in range(1, size.bit_length()) if size >> n >= smallest)]


def on_chip_advice(error: BaseException) -> str | None:
    """Returns what to do if the error says that a kernel overflowed on-chip memory, else None."""
    cause = r"\b[vs]mem\b|shared memory (size|limit)"
    first_line = str(error).partition("\n")[0]  # a report of device memory lists VMEM further on
    if not re.search(cause, first_line, re.IGNORECASE):
        return None
    return (
        "A kernel's blocks do not fit the chip's own fast memory, so a smaller batch will not "
        "help. Set KVLAB_KERNELS=xla to run without the kernels, unset KVLAB_BLOCKS if it is set, "
        "and report this with the output of `kvlab devices`."
    )
