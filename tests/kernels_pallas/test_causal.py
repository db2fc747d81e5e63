import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from kvlab.kernels_pallas import blocks, causal_attention
from kvlab.kernels_pallas.target import in_mode
from tests.kernels_pallas.delta_rule_oracle import document_starts
from tests.kernels_pallas.support import (
    IMPLEMENTATIONS,
    as_on_a_t4,
    assert_close,
    interpreted,
    runnable,
)


def float64_attention(ids, window, q, k, v, sinks=None):
    time, repeats = q.shape[1], q.shape[2] // k.shape[2]
    document = np.where(ids == 0, -1, np.cumsum(document_starts(ids), axis=1))
    mask = np.tril(document[:, :, None] == document[:, None])
    mask = np.triu(mask, 1 - (window or ids.size))[:, None, -time:]
    k, v = (jnp.repeat(x, repeats, axis=2) for x in (k, v))
    weights = mask * jnp.exp(jnp.einsum("bthw,bshw->bhts", q, k) / np.sqrt(q.shape[-1]))
    total = weights.sum(axis=3) + (0 if sinks is None else jnp.exp(sinks)[..., None])
    out = jnp.einsum("bhts,bshw->bthw", weights / total[..., None], v)
    return out * (ids[:, -time:, None, None] != 0)


def check(
    implementation, time, ids, *, value=24, dtype=np.float32, tolerance=1e-5, window=None, sinks=()
):
    """`sinks` is the shape of the sink logits, if there are any."""
    rng = np.random.default_rng(0)
    batch, length = ids.shape
    shapes = [(time, 4, value), (time, 4, 16), (length, 2, 16), (length, 2, value)]
    arrays = [rng.normal(size=(batch, *shape)).astype(dtype) for shape in shapes]
    arrays += [np.float32(4 + rng.normal(size=sinks))] if sinks else []

    def with_gradients(function, cotangent, *inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, *pull_back(cotangent)

    def kernel(q, k, v, sinks=None):
        options = {"implementation": implementation, "window": window, "sink_logits": sinks}
        return causal_attention(q, k, v, segment_ids=ids, **options)

    run = jax.jit(with_gradients, static_argnums=0)
    with runnable(implementation):
        actual = run(kernel, *arrays)
    with jax.enable_x64(True):
        doubles = [x.astype(np.float64) for x in arrays]
        expected = run(lambda *inputs: float64_attention(ids, window, *inputs), *doubles)
    for name, got, wanted in zip(
        ("out", "dq", "dk", "dv", "dsinks"), actual, expected, strict=False
    ):
        assert_close(got, wanted, tolerance, name)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("time", [1100, 300], ids=["whole", "after-a-past"])
def test_packed_and_padded_rows(implementation, time):
    ids = [np.repeat([0, 5, 0, 5, 2, 5, 0], [3, 500, 9, 400, 1, 180, 7]), np.ones(1100, int)]
    check(implementation, time, np.array(ids))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_window_and_sink_logits(implementation):
    ids = np.array([np.repeat([0, 5, 2, 0], [3, 900, 390, 7]), np.ones(1300, int)])
    check(implementation, 1100, ids, window=130, sinks=(2, 4))


@interpreted("tpu")
def test_splash_takes_a_long_row_in_larger_blocks_and_several_calls():
    small = {"causal_tokens": 128, "causal_long_row": 512, "causal_table": 8}
    ids = np.repeat([1, 2], [100, 800])[None]
    with in_mode(blocks=blocks.changed(blocks.TPU, small)):
        check("tpu", 700, ids, window=300)


@pytest.mark.parametrize("window", [None, 300])
def test_splashs_table_is_that_of_the_whole_mask(window):
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    from kvlab.kernels_pallas.causal.tpu import BandMask

    def tables(mask):
        return jax.tree.leaves(splash.make_splash_mha_single_device(splash.MultiHeadMask([mask])))

    whole = splash.LocalMask((512, 1024), (window and window - 1, 0), 383)
    for found, wanted in zip(
        tables(BandMask((512, 1024), window, 383)), tables(whole), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def test_cudnn_is_given_the_window():
    check("gpu", 32, np.ones((1, 32), int), value=16, dtype=jnp.bfloat16, tolerance=0.01, window=5)


@pytest.mark.parametrize("implementation", ["xla", "tpu", "gpu"])
def test_blocks_outside_the_window_are_not_read(implementation):
    """A masked value still enters a product, so a NaN there would show."""
    q, k = np.ones((1, 128, 1, 16), np.float32), np.ones((1, 8192, 1, 16), np.float32)
    v = np.where(np.arange(8192)[:, None, None] < 4096, np.nan, k)
    with runnable(implementation), as_on_a_t4():
        out = causal_attention(q, k, v, window=100, implementation=implementation)
    np.testing.assert_allclose(out, 1, rtol=1e-5)


@pytest.mark.parametrize("ids", [[3, 3, 3, 0], [0, 1, 1, 1], [1, 1, 2, 2], [1, 0, 1, 1]])
@interpreted("gpu")
def test_cudnn_is_given_only_rows_that_need_no_mask(ids):
    check("gpu", 32, np.repeat(ids, 8)[None], value=16, dtype=jnp.bfloat16, tolerance=0.01)


@pytest.mark.parametrize("implementation", ["xla", "gpu"])
def test_blocks_in_bf16(implementation):
    ids = np.repeat([1, 2], [100, 500])[None]
    check(implementation, 600, ids, dtype=jnp.bfloat16, tolerance=0.01)


def test_xla_on_an_accelerator():
    with as_on_a_t4():
        test_packed_and_padded_rows("xla", 1100)


def precisions(jaxpr):
    """Of every matrix product, inside kernels too."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from precisions(inner)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "HIGHEST"), ("bfloat16", "DEFAULT")])
def test_splash_multiplies_at_the_precision_of_its_inputs(dtype, precision):
    """An interpreter computes at full precision whatever is asked, so this reads the program."""

    def loss(x):
        return causal_attention(x, x, x, implementation="tpu").sum()

    x = jax.ShapeDtypeStruct((1, 128, 2, 16), dtype)
    for function, products in ((loss, 2), (jax.grad(loss), 9), (jax.grad(jax.checkpoint(loss)), 9)):
        with runnable("tpu"):
            found = list(precisions(jax.make_jaxpr(function)(x).jaxpr))
        assert len(found) >= products
        assert set(found) == {(jax.lax.Precision[precision],) * 2}


def test_blocks_hold_no_time_by_time_matrix():
    time = 8192
    x = jax.ShapeDtypeStruct((1, time, 1, 16), jnp.float32)

    def loss(q, k, v):
        return causal_attention(q, k, v, implementation="xla").sum()

    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < time * time
    assert not re.search(rf"\b{time},{time}\b", compiled.as_text())
