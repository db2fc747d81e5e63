import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.kernels import cases
from kvlab.kernels_pallas import DotScores, Quantized, decode_attention
from kvlab.kernels_pallas.decode.quantized import dequantized
from tests.kernels_pallas.decode_oracle import (
    FORMS,
    as_float64,
    check,
    make_case,
    masked,
    pooled,
    quantized,
)
from tests.kernels_pallas.support import (
    IMPLEMENTATIONS,
    as_on_a_t4,
    interpreted,
    runnable,
    variants,
)

every_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


@pytest.mark.parametrize(("implementation", "form"), variants(*FORMS, kernels=4))
def test_full_partial_and_empty_rows_over_ragged_blocks(implementation, form):
    lengths = [1100, 1025, 1, 0]
    check(implementation, *make_case(form, lengths, 1100), lengths)


@every_implementation
@pytest.mark.parametrize("form", ["mla", "lrkv-rebuilt-normed"])
def test_bf16(implementation, form):
    lengths = [70, 33]
    case = make_case(form, lengths, 80, dtype=jnp.bfloat16)
    check(implementation, *case, lengths, tolerance=0.01, return_mass=False)


@every_implementation
def test_groups_that_straddle_blocks_of_heads(implementation):
    check(implementation, *make_case("lrkv-scaled", [20], 24, heads=42, groups=7), [20])


@pytest.mark.parametrize("lengths", [[16500, 16500], [2049, 0]])
def test_a_long_latent_in_large_blocks(lengths):
    check("xla", *make_case("mla", lengths, 16500), lengths)


@pytest.mark.parametrize("capacity", [100, 1100])
@pytest.mark.parametrize("form", ["gqa", "mla", "lrkv-rebuilt-normed"])
def test_xla_on_an_accelerator(form, capacity):
    lengths = [capacity, 37, 0]
    with as_on_a_t4():
        check("xla", *make_case(form, lengths, capacity), lengths)


@every_implementation
@pytest.mark.parametrize(
    ("form", "key_bits", "value_bits", "mask_groups"),
    [
        ("gqa", 8, 4, 3),
        ("gqa", -4, -3, 3),
        ("mla", 4, 4, 1),
        ("lrkv-scaled", 8, 8, 0),
        ("lrkv-rebuilt-normed", 4, 8, 1),
    ],
)
def test_quantised_and_masked_slots(implementation, form, key_bits, value_bits, mask_groups):
    lengths = [150, 129, 1, 0]
    case = quantized(*make_case(form, lengths, 150), key_bits, value_bits)
    check(implementation, *(masked(*case, mask_groups) if mask_groups else case), lengths)


@pytest.mark.parametrize("value_bits", [8, 4], ids=["whole, in integers", "in blocks"])
def test_a_long_quantised_cache_in_xla(value_bits):
    lengths = [4200, 2101, 0]
    case = masked(*quantized(*make_case("gqa", lengths, 4201), 8, value_bits), 1)
    check("xla", *case, lengths)
    with as_on_a_t4():
        check("xla", *case, lengths)


@every_implementation
def test_plain_integer_keys_and_values_are_read_in_the_querys_type(implementation):
    scores, _ = make_case("gqa", [9], 9, dtype=jnp.bfloat16)
    keys, values = np.random.default_rng(0).integers(-3, 4, (2, 1, 3, 24, 9), np.int8)
    check(implementation, DotScores(scores.queries, (keys,)), (values,), [9], tolerance=0.01)


@pytest.mark.parametrize(("bits", "steps"), [(8, 254), (4, 15)])
def test_quantising_is_off_by_half_a_step_at_most(bits, steps):
    x = np.random.default_rng(0).normal(size=(1, 2, 16, 6)).astype(np.float32)
    x[..., 0], x[..., 1], x[:, :, 3, 2] = 0, 1.003, 1e30
    x[..., 3] *= 1e-20
    stored = Quantized.of(x, bits)
    assert [y.nbytes for y in (stored.codes, stored.scale)] == [x.size * bits // 8, 2 * 2 * 6]
    largest = np.abs(x).max(axis=2, keepdims=True)
    span = 2 * largest if bits == 8 else np.ptp(x, axis=2, keepdims=True) + largest / 256
    assert np.all(np.abs(as_float64(stored) - x) <= span / steps / 2 + largest / 256)


@pytest.mark.parametrize(("bits", "least"), [(4, 0.01154), (3, 0.03744)])
def test_symmetric_codes_beat_the_best_fixed_step(bits, least):
    """`least` is the error of the best uniform quantiser for N(0, 1), from Max (1960)."""
    x = np.random.default_rng(0).normal(size=(1, 2, 64, 500)).astype(np.float32)
    x[..., 0], x[..., 1], x[..., 2] = 0, 1e30 * x[..., 1], 1e-20 * x[..., 2]
    stored = Quantized.symmetric(x, bits)
    assert [y.nbytes for y in jax.tree.leaves(stored)] == [x.size * bits // 8, 2 * 2 * 500]
    np.testing.assert_allclose(dequantized(stored), as_float64(stored), rtol=1e-6)
    errors, squares = (np.sum(y**2, axis=2) for y in (as_float64(stored) - x, np.float64(x)))
    # Without clipping, each channel would be off by half a step at most.
    assert np.all(errors <= 64 * (np.abs(np.float64(x)).max(axis=2) / (2**bits - 1)) ** 2)
    assert errors[..., 3:].sum() / squares[..., 3:].sum() < 0.9 * least


def pool_case(bits, masks, dtype=np.float32):
    """Four KV heads of two query heads each, with two parts of keys and of values."""
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.normal(size=(2, *shape)).astype(dtype)

    keys, values = ([random(4, x, 150) for x in widths] for widths in ((24, 1), (40, 6)))
    case = DotScores((random(8, 24) / 5, random(8, 1)), tuple(keys)), tuple(values)
    case = quantized(*case, *bits) if bits else case
    return masked(*case, 4) if masks else case


@every_implementation
@pytest.mark.parametrize(
    ("bits", "masks", "offsets", "shards", "alignment"),
    [
        (None, False, [300, 131, 457, 3], 1, 1),
        ((8, 8), False, [448, 16, 112, 272], 2, 16),
        ((-4, -3), True, [256, 0, 384, 128], 4, 128),
    ],
)
def test_each_kv_head_reads_its_own_span(implementation, bits, masks, offsets, shards, alignment):
    case, lengths = pool_case(bits, masks), [[150, 129, 1, 70], [17, 0, 150, 128]]
    check(implementation, *case, lengths, pool=pooled(*case, offsets, shards, 607, alignment))


@every_implementation
def test_a_pool_may_hold_bf16_as_bits(implementation):
    case = pool_case((8, 4), False, jnp.bfloat16)
    scores, values, spans = pooled(*case, [0, 160, 320, 480], 1, 630, 16)
    keys, values = jax.tree.map(
        lambda x: x.view(np.uint16) if x.dtype == jnp.bfloat16 else x, (scores.keys, values)
    )
    pool = DotScores(scores.queries, keys), values, spans
    check(implementation, *case, [[150, 9, 1, 70]] * 2, tolerance=0.01, pool=pool)


def test_integer_queries_are_refused():
    scores = DotScores((np.ones((1, 2, 4), np.int8),), (np.ones((1, 1, 4, 3), np.int8),))
    with pytest.raises(ValueError, match="floating point"):
        decode_attention(scores, None, np.array([3]))


@interpreted("gpu")
def test_a_gpu_program_folds_several_blocks():
    lengths = [300, 129] * 64
    check("gpu", *make_case("mqa", lengths, 300, heads=1, key=2, value=2), lengths)


@every_implementation
def test_consecutive_heads_share_a_group(implementation):
    values = np.zeros((1, 2, 4, 8), np.float32)
    values[:, 1] = 1
    scores = DotScores((np.ones((1, 6, 4), np.float32),), (np.ones_like(values),))
    with runnable(implementation):
        (out,), _ = decode_attention(scores, [values], np.array([5]), implementation=implementation)
    np.testing.assert_allclose(out[0, :, 0], [0, 0, 0, 1, 1, 1], atol=1e-6)


def test_groups_must_divide_the_heads():
    with pytest.raises(ValueError, match="dividing the 3 heads"):
        decode_attention(*make_case("gqa", [1], 4, heads=3, groups=2), np.array([1]))


@pytest.mark.parametrize("device", [contextlib.nullcontext, as_on_a_t4], ids=["here", "t4"])
@pytest.mark.parametrize(
    ("form", "size", "dtype"),
    [("gqa", 4, "float32"), ("mla", 512, "float32"), ("gqa", 4, "bfloat16")],
)
def test_xla_holds_no_copy_of_the_cache(form, size, dtype, device):
    with device():
        memory = cases.decode(form, 4, 8192, 8, size, dtype=dtype).compiled("xla").memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4  # the values are half


@pytest.mark.parametrize("device", [contextlib.nullcontext, as_on_a_t4], ids=["here", "t4"])
def test_xla_holds_no_copy_of_a_pool(device):
    with device():
        memory = cases.pooled(4, 512, 8, 4, 8, "float32").compiled("xla").memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 8
