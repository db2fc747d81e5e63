"""A probe: the small call on which a kernel is compared with XLA, before it serves larger ones."""

import abc
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.kernels_pallas.blocks import TPU, TpuBlocks, tpu_blocks
from kvlab.kernels_pallas.checks import relative_error, widened, with_gradients
from kvlab.kernels_pallas.mode import current_mode, in_mode
from kvlab.kernels_pallas.padding import power_of_two
from kvlab.kernels_pallas.target import target_platform


@dataclass(frozen=True)
class Probe(abc.ABC):
    """Stands for a class of calls: those with its dtypes, head sizes, features and block sizes.

    Its fields are JSON values, so that a stored verdict can be checked again.
    """

    operation: ClassVar[str]  # the public function that it calls
    dtype: str

    @abc.abstractmethod
    def inputs(self, random: np.random.Generator) -> tuple:
        """Returns random arrays. NumPy makes them, so that nothing has to be compiled."""

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], backend: str, *inputs: Any) -> Any:
        """Calls the operation's public function, in a way that this back end supports."""

    def blocks(self, table: Any) -> Any:
        """Returns the block sizes under which this small call runs the code of a large one."""
        return table


def prepare_probe(probe: Probe, backend: str, gradient: bool) -> Callable[[], float]:
    """Runs XLA in float32, and returns a function that runs the back end and gives its error."""
    function = getattr(importlib.import_module(__package__), probe.operation)
    inputs = probe.inputs(np.random.default_rng(0))

    def run(probed: str, arrays: tuple) -> Any:
        call = functools.partial(probe.call, function, backend)
        with in_mode(probed=probed):
            compiled = jax.jit(functools.partial(with_gradients, call) if gradient else call)
            return jax.block_until_ready(compiled(*arrays))

    expected = run("xla", widened(inputs))
    return lambda: relative_error(run(backend, inputs), expected)


def largest_blocks() -> TpuBlocks:
    """Returns the block sizes that a probe's lengths must cross. No GPU's exceed a TPU's."""
    return tpu_blocks() if (current_mode().interpreted or target_platform()) == "tpu" else TPU


def normal(random: np.random.Generator, shape: tuple, dtype: str, scale: float = 1.0) -> Any:
    return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def ragged_length(length: int, smallest_block: int, largest_block: int) -> int:
    """Returns a length that takes the same block size as `length`, and ends within a block.

    Blocks are powers of two. A length past the largest becomes a little over two of those.
    """
    if length > largest_block:
        return 2 * largest_block + 22
    return power_of_two(length, smallest_block) - 6


def packed_ids(batch: int, length: int) -> np.ndarray:
    """Returns segment ids with two documents and then padding, at other places in each row."""
    borders = (length * np.array([0.37, 0.9])).astype(int) - np.arange(batch)[:, None]
    passed = np.arange(length)[:, None] > borders[:, None]
    return np.array([1, 2, 0], np.int32)[passed.sum(axis=2)]
