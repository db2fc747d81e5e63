import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvlab.kernels_pallas import grouped_matmul
from kvlab.kernels_pallas.grouped import xla
from tests.kernels_pallas.support import (
    IMPLEMENTATIONS,
    as_on_a_t4,
    assert_close,
    interpreted,
    runnable,
)


def float64_product_and_gradients(x, weights, sizes, d_out):
    out, d_x, d_weights = (np.zeros(y.shape) for y in (d_out, x, weights))
    x, weights, d_out = (np.asarray(y, np.float64) for y in (x, weights, d_out))
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        out[rows], d_x[rows] = x[rows] @ weights[group], d_out[rows] @ weights[group].T
        d_weights[group] = x[rows].T @ d_out[rows]
    return out, d_x, d_weights


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("rows", "dtype", "tolerance"),
    [(3, "float32", 1e-5), (150, "float32", 1e-5), (40, "bfloat16", 5e-3)],
)
def test_uneven_and_empty_groups_and_unused_rows(implementation, rows, dtype, tolerance):
    @jax.jit
    def run(x, weights, sizes, d_out):
        out, pull_back = jax.vjp(
            lambda x, weights: grouped_matmul(x, weights, sizes, implementation=implementation),
            x,
            weights,
        )
        return out, *pull_back(d_out)

    rng = np.random.default_rng(0)
    shapes = ((rows, 70), (7, 70, 90), (rows, 90))
    x, weights, d_out = (jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes)
    for used in (rows, rows, rows, rows - 1, rows // 2, 0):
        sizes = rng.multinomial(used, rng.dirichlet(np.full(7, 0.4)))
        inputs = (jnp.where(np.arange(rows)[:, None] < used, x, np.nan), weights, sizes, d_out)
        with runnable(implementation):
            actual = run(*inputs)
        for found, expected in zip(actual, float64_product_and_gradients(*inputs), strict=True):
            assert_close(found, expected, tolerance, f"sizes {sizes}")


@pytest.mark.parametrize("rows", [3, 150])
def test_xla_on_an_accelerator(rows):
    with as_on_a_t4():
        test_uneven_and_empty_groups_and_unused_rows("xla", rows, "float32", 1e-5)


@interpreted("tpu")
def test_tpu_tiles_that_overhang_the_matrices():
    rng, sizes = np.random.default_rng(0), np.array([130, 0, 9])
    x, weights = (rng.normal(size=x).astype(np.float32) for x in ((140, 520), (3, 520, 530)))
    with runnable("tpu"):
        out, pull_back = jax.vjp(lambda *both: grouped_matmul(*both, sizes), x, weights)
        actual = out, *pull_back(out)
    expected = float64_product_and_gradients(x, weights, sizes, out)
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted, 1e-5)


@pytest.mark.parametrize("rows", [8, 128, 4096])
def test_flops_follow_the_rows_and_not_the_groups(rows, monkeypatch):
    """Counted as they run, since the compiler's estimate takes a loop's body only once."""
    multiplied, dot = [], xla.dot
    monkeypatch.setattr(xla, "dot", lambda x, *rest: multiplied.append(len(x)) or dot(x, *rest))
    sizes = np.random.default_rng(0).multinomial(rows, np.full(32, 1 / 32))
    with jax.disable_jit():
        grouped_matmul(np.ones((rows, 4)), jnp.ones((32, 4, 4)), sizes, implementation="xla")
    assert rows <= sum(multiplied) <= 2.2 * rows  # a dense product would take 32 * rows
