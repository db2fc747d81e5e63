"""Block sizes for each device, and how they shrink to fit its on-chip memory (VMEM on a TPU).

`python -m benchmarks.accelerator` searches for better ones.
"""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from kvlab.errors import KvlabError, check_version
from kvlab.kernels_pallas.padding import round_up
from kvlab.kernels_pallas.target import (
    compute_capability,
    current_mode,
    target_kind,
    target_platform,
)

MEASURED_VARIABLE = "KVLAB_BLOCKS"
LANES = 128  # a TPU pads an array's last axis to a multiple of this
TOO_WIDE = "its smallest block does not fit this TPU's on-chip memory (VMEM)"


class Launch(NamedTuple):
    """A Triton kernel's launch parameters: warps per program, and software pipeline stages."""

    warps: int
    stages: int = 1

    def of(self, kernel: Callable[..., None], name: str, **options: Any) -> Callable[..., Any]:
        """Returns the kernel as a `pallas_call` with these parameters."""
        from jax.experimental.pallas import pallas_call, triton  # which not every JAX has

        params = triton.CompilerParams(num_warps=self.warps, num_stages=self.stages)
        return pallas_call(kernel, name=name, compiler_params=params, **options)


class DecodeLaunch(NamedTuple):
    """Block size limits and launch parameters for the Triton decode attention kernel."""

    slots: int
    kibibytes: int  # KV cache per block, which limits the heads in a program
    heads: int
    programs: int  # the target grid size, which sets the number of KV splits
    warps: int
    stages: int


class MosaicDecode(NamedTuple):
    """The Mosaic GPU decode kernel's pipeline and grid."""

    stages: int  # blocks of 64 slots in flight, if they fit
    kibibytes: int  # of shared memory for a whole program
    programs: int


@dataclass(frozen=True)
class XlaBlocks:
    """Block sizes for the XLA paths. The defaults suit an accelerator without kernels (a T4)."""

    loops: bool = False  # whether loops and branches that depend on the data are cheap
    delta_chunk: int = 64
    delta_span: int | None = None  # tokens whose chunks are prepared together; None: all
    decode_slots: int = 4096
    decode_long_slots: int | None = None  # block size for an MLA latent beyond the CPU's cache
    decode_pool_slots: int = 64  # of one KV head in a pool, if `loops`
    decode_codes: int = 1 << 18  # of a quantised array that a CPU converts at a time
    causal_tokens: tuple[int, int] = (512, 512)  # queries, keys
    few_rows: int = 0  # a projection of up to this many rows uses a split-K product


@dataclass(frozen=True)
class TpuBlocks:
    """The largest blocks of the TPU kernels. Each kernel takes smaller ones if VMEM requires."""

    delta_chunk: int = 64
    delta_chunks: int = 8  # in a grid step
    delta_step_heads: int = 8  # in a grid step, for a single token
    decode_slots: int = 1024
    decode_bytes: int = 2 << 20  # of KV cache in a block
    causal_tokens: int = 512
    causal_long_row: int = 32768  # tokens, from which blocks are twice as large, if they fit
    causal_table: int = 1 << 15  # the most blocks in a call, at 3 bytes of scalar memory each
    grouped: int = 512  # along each side of a tile, which is about where a v5e's matrix unit fills


@dataclass(frozen=True)
class GpuBlocks:
    """Block sizes for the GPU kernels, for heads of 128 in bf16 (`shrunk` adapts them).

    The defaults fit an L4's 99 KiB of shared memory.
    """

    delta_chunk: int = 32
    delta_columns: int = 32  # values in a program of the scan
    delta_pair_columns: int = 32  # keys in a program of the pair scores
    delta_decay_backward_columns: int = 32
    delta_pair: Launch = Launch(4)
    delta_solve: Launch = Launch(4)
    delta_scan: Launch = Launch(4, 2)
    delta_solve_backward: Launch = Launch(4)
    delta_decay_backward: Launch = Launch(4)
    decode_one_part: DecodeLaunch = DecodeLaunch(64, 40, 32, 512, 4, 2)
    decode_two_parts: DecodeLaunch = DecodeLaunch(64, 40, 16, 512, 4, 2)
    decode_rebuilt: DecodeLaunch = DecodeLaunch(32, 32, 16, 512, 8, 2)
    causal_tokens: tuple[int, int] = (64, 32)  # tokens per program, and per inner loop step
    causal: Launch = Launch(4, 2)
    causal_backward_tokens: tuple[int, int] = (64, 32)
    causal_backward: Launch = Launch(4, 2)
    grouped_tile: tuple[int, int, int] = (64, 128, 64)  # rows, outputs, depth
    grouped: Launch = Launch(4, 2)
    mosaic_decode: MosaicDecode = MosaicDecode(2, 96, 512)
    mosaic_delta_stages: int = 2
    mosaic_first: tuple[str, ...] = ()  # the operations in which it was timed ahead of Triton


CPU = XlaBlocks(
    loops=True,
    delta_chunk=16,
    delta_span=256,
    decode_slots=256,
    decode_long_slots=2048,
    causal_tokens=(128, 256),
    few_rows=8,
)
TPU = TpuBlocks()
L4 = GpuBlocks()
H100 = GpuBlocks(
    delta_chunk=64,
    delta_scan=Launch(4, 3),
    delta_pair_columns=64,
    decode_one_part=DecodeLaunch(128, 100, 32, 1056, 4, 2),
    decode_two_parts=DecodeLaunch(64, 100, 32, 256, 4, 2),
    decode_rebuilt=DecodeLaunch(32, 72, 16, 1056, 8, 2),
    causal_tokens=(64, 64),
    causal=Launch(4, 3),
    causal_backward_tokens=(64, 64),
    grouped_tile=(128, 256, 64),
    grouped=Launch(8, 3),
    mosaic_decode=MosaicDecode(2, 176, 1056),
)
# These two are the H100's, scaled to each card's shared memory and count of SMs, and not tuned.
A100 = replace(
    H100,
    delta_scan=Launch(4, 2),
    decode_one_part=DecodeLaunch(128, 72, 32, 864, 4, 2),
    decode_two_parts=DecodeLaunch(64, 72, 32, 216, 4, 2),
    decode_rebuilt=DecodeLaunch(32, 52, 16, 864, 8, 2),
    grouped_tile=(128, 128, 64),
    mosaic_decode=MosaicDecode(2, 104, 864),
)
B200 = replace(
    H100,
    decode_one_part=H100.decode_one_part._replace(programs=1184),
    decode_two_parts=H100.decode_two_parts._replace(programs=296),
    decode_rebuilt=H100.decode_rebuilt._replace(programs=1184),
)
# By compute capability, so that an H200 gets the H100's. Any other card gets the smallest blocks.
GPUS = {(8, 0): A100, (9, 0): H100, (10, 0): B200, (10, 3): B200}

Blocks = TypeVar("Blocks", GpuBlocks, TpuBlocks)
Size = TypeVar("Size")


def gpu_blocks() -> GpuBlocks:
    return _overridden(GPUS.get(compute_capability() or (0, 0), L4))


def tpu_blocks() -> TpuBlocks:
    return _overridden(TPU)


def changed(blocks: Blocks, changes: Mapping[str, Any]) -> Blocks:
    """Returns the block sizes with changes that are given as JSON values."""
    kinds = {name: type(getattr(blocks, name)) for name in changes}
    return replace(blocks, **{n: getattr(x, "_make", x)(changes[n]) for n, x in kinds.items()})


def _overridden(built_in: Blocks) -> Blocks:
    """Returns the block sizes of the current mode, or of KVLAB_BLOCKS, or else the built-in."""
    if isinstance(tried := current_mode().blocks, type(built_in)):
        return tried
    path = os.environ.get(MEASURED_VARIABLE)
    return _measured(built_in, path, target_kind()) if path else built_in


@functools.cache
def _measured(built_in: Blocks, path: str, device: str) -> Blocks:
    """Applies the changes that `benchmarks.accelerator` found to be faster on this device."""
    try:
        stored = json.loads(Path(path).read_bytes())
        check_version(stored["format_version"], 1, path)
        if (measured_on := stored["machine"]["device"]) != device:
            raise ValueError(f"it is of a {measured_on}, not a {device}")
        blocks = changed(built_in, stored["rows"]["blocks"])
        numbers = jax.tree.leaves({**vars(blocks), "mosaic_first": ()})
        if not all(type(x) is int and x > 0 for x in numbers):
            raise ValueError("a size is not a whole number above 0")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise KvlabError(
            f"{MEASURED_VARIABLE}={path} has no block sizes for this device ({error!r:.200}). "
            "Name the accelerator.json of a finished benchmarks.accelerator, or unset it."
        ) from error
    return blocks


def slot_multiple() -> int:
    """Returns what a cache's capacity should be a multiple of, so that a GPU's loads align."""
    return 64 if target_platform() == "gpu" else 1


def xla_blocks() -> XlaBlocks:
    return CPU if target_platform() == "cpu" else XlaBlocks()


def shrunk(tokens: int, row_bytes: int) -> int:
    """Scales down a kernel's block size, in tokens, so that wide heads still fit on-chip memory.

    `tokens` suits 256 bytes per token (128 bfloat16 values), and `row_bytes` is the actual size.
    The result is at least 16.
    """
    return max(16, min(tokens, tokens * 256 // row_bytes))


def tiled_bytes(*shape: int, itemsize: int = 4) -> int:
    """Returns an array's bytes in VMEM, which pads its last two axes to tiles of 4 KiB."""
    *leading, rows, columns = shape
    return math.prod(leading) * round_up(rows * itemsize, 32) * round_up(columns, LANES)


def first_fitting(sizes: Iterable[Size], bytes_for: Callable[[Size], int]) -> Size | None:
    """Returns the first block size whose TPU kernel fits VMEM, or None if none does."""
    # What the compiler allows one kernel by default, whatever the chip has.
    limit = (32 if re.match("TPU ?(v6|7)", target_kind()) else 16) << 20
    return next((size for size in sizes if bytes_for(size) <= limit), None)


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
