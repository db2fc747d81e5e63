"""The delta rule in float64, in its (I - beta k k^T) form, and checks against it."""

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.kernels_pallas import gated_delta_rule
from tests.kernels_pallas.support import assert_close, runnable

NAMES = ("out", "state", "dq", "dk", "dv", "dg", "dbeta", "dstate")
FLOAT32 = (1e-5,) * 2 + (1e-4,) * 6
BF16 = (0.005, 0.005, 0.008, 0.008, 0.008, 0.02, 0.02, 0.008)


def make_inputs(time, *, per_channel=True, batch=1, heads=2, key=32, value=48, seed=0):
    rng = np.random.default_rng(seed)
    q, k = rng.normal(size=(2, batch, time, heads, key))
    inputs = {
        "q": q / np.linalg.norm(q, axis=-1, keepdims=True),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": rng.normal(size=(batch, time, heads, value)),
        "g": -np.exp(rng.uniform(-6, 0, size=k.shape if per_channel else k.shape[:3])),
        "beta": rng.uniform(size=k.shape[:3]),
        "initial_state": rng.normal(size=(batch, heads, key, value)),
    }
    return {name: x.astype(np.float32) for name, x in inputs.items()}


def document_starts(segment_ids):
    starts = np.zeros(segment_ids.shape, bool)
    for row, ids in enumerate(segment_ids):
        real = np.flatnonzero(ids)
        starts[row, real[1:]] = ids[real[1:]] != ids[real[:-1]]
    return starts


def _one_head(q, k, v, g, beta, state, real, starts):
    def step(state, token):
        q, k, v, g, beta, real, start = token
        decayed = jnp.diag(jnp.exp(g) * jnp.ones_like(k)) @ state * (1 - start)
        new = (jnp.eye(len(k)) - beta * jnp.outer(k, k)) @ decayed + beta * jnp.outer(k, v)
        return jnp.where(real, new, state), real * (q @ new) / np.sqrt(len(k))

    state, out = jax.lax.scan(step, state, (q, k, v, g, beta, real, starts))
    return out, state


def _with_gradients(function, inputs, cotangents):
    if cotangents is None:
        return function(*inputs)
    outputs, pull_back = jax.vjp(function, *inputs)
    cotangents = tuple(c.astype(x.dtype) for c, x in zip(cotangents, outputs, strict=True))
    return *outputs, *pull_back(cotangents)


@jax.jit
def _oracle(inputs, cotangents, real, starts):
    heads = jax.vmap(jax.vmap(_one_head, (1, 1, 1, 1, 1, 0, None, None), (1, 0)))
    return _with_gradients(lambda *x: heads(*x, real, starts), inputs, cotangents)


@jax.jit(static_argnums=3)
def _kernel(inputs, cotangents, segment_ids, implementation):
    def function(q, k, v, g, beta, state):
        return gated_delta_rule(q, k, v, g, beta, None, state, segment_ids, implementation)

    return _with_gradients(function, inputs, cotangents)


def check(implementation, inputs, segment_ids=None, *, gradients=True, tolerances=FLOAT32):
    rng = np.random.default_rng(1)
    cotangents = gradients and [
        rng.normal(size=inputs[name].shape).astype(inputs[name].dtype)
        for name in ("v", "initial_state")
    ]
    arrays = (list(inputs.values()), cotangents or None)
    with runnable(implementation):
        actual = _kernel(*arrays, segment_ids, implementation)
    ids = np.ones(inputs["q"].shape[:2], int) if segment_ids is None else segment_ids
    with jax.enable_x64(True):
        doubles = jax.tree.map(lambda x: np.asarray(x, np.float64), arrays)
        expected = _oracle(*doubles, ids != 0, document_starts(ids))
    assert actual[0].dtype == inputs["v"].dtype
    assert actual[1].dtype == np.float32
    for name, tolerance, got, wanted in zip(NAMES, tolerances, actual, expected, strict=False):
        assert_close(got, wanted, tolerance, name)
