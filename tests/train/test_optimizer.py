import jax
import numpy as np
import pytest

from kvlab.configs.sections import TrainConfig
from kvlab.train.optimizer import make_optimizer, rate_share

SHAPES = {"mlp.kernel": (8, 16), "embedding": (8, 16), "norm.gain": (8,)}


def first_update(gradients, **settings):
    optimizer = make_optimizer(TrainConfig(warmup_steps=0, **settings))
    weights = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    return jax.jit(optimizer.update)(gradients, optimizer.init(weights), weights)


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.7, 0.4, 0.1]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 0.55, 0.1]),
    ],
)
def test_schedules_by_hand(decay, expected):
    share = rate_share(TrainConfig(steps=6, warmup_steps=2, decay=decay))
    np.testing.assert_allclose([share(step) for step in range(6)], expected, rtol=1e-6)


def test_muon_orthogonalises_projections_and_leaves_tables_to_adamw():
    rng = np.random.default_rng(0)
    gradients = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
    updates, _ = first_update(gradients, optimizer="muon", weight_decay=0)
    singular_values = np.linalg.svd(updates["mlp.kernel"], compute_uv=False) / 0.02
    assert singular_values.max() / singular_values.min() < 1.8
    assert 0.6 < singular_values.min() < 1.5
    expected = -1e-3 * np.sign(gradients["embedding"])
    np.testing.assert_allclose(updates["embedding"], expected, rtol=1e-3)


def test_vectors_get_no_weight_decay():
    zeros = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
    updates, _ = first_update(zeros, weight_decay=0.5)
    np.testing.assert_allclose(updates["mlp.kernel"], -0.5e-3)
    assert not updates["norm.gain"].any()


def test_gradients_are_clipped_before_adam_sees_them():
    large = {name: np.full(shape, 100, np.float32) for name, shape in SHAPES.items()}
    _, state = first_update(large, clip_norm=2)
    momentum = np.concatenate([x.ravel() for x in state[1][0].mu.values()])
    assert np.linalg.norm(momentum) == pytest.approx((1 - 0.9) * 2, rel=1e-5)
