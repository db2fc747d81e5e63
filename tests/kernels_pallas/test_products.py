import jax
import numpy as np
import pytest

from kvlab.kernels_pallas.products import cos_sin


@pytest.mark.parametrize(("largest", "tolerance"), [(10, 1e-6), (1e4, 1e-6), (4e5, 2e-5)])
def test_cos_sin(largest, tolerance):
    angle = np.linspace(-largest, largest, 100_001, dtype=np.float32)
    exact = angle.astype(np.float64)
    np.testing.assert_allclose(
        jax.jit(cos_sin)(angle), [np.cos(exact), np.sin(exact)], rtol=0, atol=tolerance
    )
