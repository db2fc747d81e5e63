"""The grouped product on a TPU, through JAX's megablox kernels.

`lax.ragged_dot` is avoided because the TPU compiler often lowers it to a dense product.
"""

from jax import Array
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jax.typing import DTypeLike

from kvlab.kernels_pallas.blocks import LANES, first_fitting, halvings, tiled_bytes, tpu_blocks
from kvlab.kernels_pallas.padding import pad_to, power_of_two, round_up
from kvlab.kernels_pallas.products import default_precision_for


def multiply(x: Array, weights: Array, sizes: Array, transposed: bool, interpret: bool) -> Array:
    tile = _tile(x, weights.shape[1 if transposed else 2], len(sizes))
    sizes = sizes.at[-1].add(sizes.sum() == 0)  # so that the grid is never empty
    operands = _in_tiles(x, tile), weights.astype(x.dtype)
    with default_precision_for(x.dtype):
        out = gmm(*operands, sizes, x.dtype, tile, transpose_rhs=transposed, interpret=interpret)
    return out[: len(x)]


def outer_sums(x: Array, y: Array, sizes: Array, dtype: DTypeLike, interpret: bool) -> Array:
    """Returns x.T @ y over each group's rows, which is the gradient of the weights."""
    tile = _tile(x, y.shape[1], len(sizes))
    with default_precision_for(x.dtype):
        return tgmm(
            _in_tiles(x, tile).T, _in_tiles(y, tile), sizes, dtype, tile, interpret=interpret
        )


def _tile(x: Array, outputs: int, groups: int) -> tuple[int, int, int]:
    def vmem_bytes(side: int) -> int:
        # Two operands and the result, twice for the pipeline; the sums, and masked float32 copies.
        return 6 * tiled_bytes(side, side, itemsize=x.itemsize) + 7 * tiled_bytes(side, side)

    rows = power_of_two(len(x) // groups, at_least=LANES)
    side = first_fitting(halvings(tpu_blocks().grouped), vmem_bytes) or LANES
    return min(rows, side), min(x.shape[1], side), min(outputs, side)


def _in_tiles(x: Array, tile: tuple[int, ...]) -> Array:
    return pad_to(x, 0, round_up(len(x), tile[0]))
