import jax.numpy as jnp
import numpy as np
import pytest

from kvlab.kernels_pallas import DotScores, decode_attention
from tests.kernels_pallas.decode_oracle import FORMS, check, make_case
from tests.kernels_pallas.support import IMPLEMENTATIONS, as_on_a_t4, runnable

every_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


@every_implementation
@pytest.mark.parametrize("form", FORMS)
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
