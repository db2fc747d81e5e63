"""The small calls on which a kernel is compared with another implementation, and their error."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvlab.kernels_pallas.blocks import TPU, TpuBlocks, tpu_blocks
from kvlab.kernels_pallas.padding import power_of_two
from kvlab.kernels_pallas.target import current_mode, in_mode, target_platform

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}  # of `relative_error`


@dataclass(frozen=True)
class Probe(abc.ABC):
    """A small random call, which stands for all with its dtypes, head sizes and features.

    Its fields are JSON values, so that a stored verdict can be checked again.
    """

    operation: ClassVar[str]
    dtype: str

    @abc.abstractmethod
    def inputs(self, random: np.random.Generator) -> tuple:
        """Returns random arrays. NumPy makes them, so that nothing has to be compiled."""

    @abc.abstractmethod
    def call(self, backend: str | None, *inputs: Any) -> Any:
        """Calls the operation's public function, in a way that this back end supports."""

    def blocks(self, table: Any) -> Any:
        """Returns the block sizes under which this small call runs the code of a large one."""
        return table

    def lowered(self, backend: str | None, gradient: bool, baseline: str = "") -> Callable[[], Any]:
        """Traces the call, and returns a function that compiles and runs it, in any thread.

        With no `backend`, the usual choice runs. A `baseline`, "xla" or "reference", takes the back
        end's place and computes in float32.
        """
        inputs, call = self.inputs(np.random.default_rng(0)), functools.partial(self.call, backend)
        inputs = widened(inputs) if baseline else inputs
        with in_mode(probed=baseline or backend):
            program = jax.jit(functools.partial(with_gradients, call) if gradient else call)
            lowered = program.lower(*inputs)
        return lambda: jax.block_until_ready(lowered.compile()(*inputs))


def with_gradients(function: Callable[..., Any], *inputs: Array) -> Any:
    """Returns a function's outputs, and the gradients of half their sum of squares."""
    outputs, pull_back = jax.vjp(function, *inputs)
    return outputs, [x for x in pull_back(outputs) if x.dtype != jax.dtypes.float0]


def widened(arrays: Any) -> Any:
    """Returns a tree of arrays with its 16-bit floats as float32."""
    narrow = (jnp.bfloat16, jnp.float16)
    return jax.tree.map(lambda x: x.astype("float32") if x.dtype in narrow else x, arrays)


def relative_error(found: Any, expected: Any) -> float:
    """Returns the largest relative RMS error over two trees of arrays, or NaN if either has one."""
    errors = _relative_rms(jax.tree.leaves(found), jax.tree.leaves(expected))
    return float(jax.device_get(errors).max())


@jax.jit
def _relative_rms(found: list[Array], expected: list[Array]) -> Array:
    def error(x: Array, y: Array) -> Array:
        x, y = x.astype(jnp.float32).ravel(), y.astype(jnp.float32).ravel()
        agrees = jnp.isinf(y) & (x == y)  # such as an empty row's log-sum-exp
        x, y = jnp.where(agrees, 0, x), jnp.where(agrees, 0, y)
        difference = jnp.linalg.norm(x - y)
        return jnp.where(difference == 0, 0, difference / jnp.linalg.norm(y))

    return jnp.stack(jax.tree.map(error, found, expected))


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
