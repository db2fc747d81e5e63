"""The layers around the delta rule: convolution, gates, padding, packing and carried state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.attention import Context
from kvlab.model.weights import named_arrays, with_arrays
from tests.kernels_pallas.support import assert_close
from tests.support import random_model, random_tokens, small_config

pytestmark = pytest.mark.slow

SIZES = {"key_dim": 32, "value_dim": 48}
X = np.random.default_rng(0).normal(size=(1, 128, 40)).astype(np.float32)


def make_model(attention, **settings):
    return random_model(small_config(attention=attention, num_layers=1, delta=SIZES, **settings))


@jax.jit
def call(layer, x, ids, cache=None):
    return layer(x, Context(jnp.zeros_like(ids), ids), cache)


def ones(x):
    return jnp.ones(x.shape[:2], jnp.int32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def float64_layer(w, x, per_channel):
    padded = np.pad(x @ w["qkv.kernel"], ((3, 0), (0, 0)))
    state, outputs = np.zeros((4, 32, 48)), []
    for t, token in enumerate(x):
        mixed = np.sum(padded[t : t + 4] * w["convolution.taps"], axis=0)
        q, k, v = np.split(mixed * sigmoid(mixed), [64, 128])
        q, k = (y.reshape(2, 32)[[0, 0, 1, 1]] for y in (q, k))
        q, k = (y / np.sqrt(np.sum(y * y, axis=1, keepdims=True) + 1e-6) for y in (q, k))
        if per_channel:
            a = token @ w["decay_down.kernel"] @ w["decay_up.kernel"]
            gate = sigmoid(token @ w["gate_down.kernel"] @ w["gate_up.kernel"])
        else:
            a, gate = token @ w["decay_input.kernel"], token @ w["gate.kernel"]
            gate = gate * sigmoid(gate)
        softplus = np.logaddexp(0, a + w["decay.bias"]).reshape(4, -1)
        state = np.exp(-np.exp(w["decay.log_rate"])[:, None] * softplus)[..., None] * state
        error = v.reshape(4, 48) - np.einsum("hkv,hk->hv", state, k)
        state += np.einsum("h,hk,hv->hkv", sigmoid(token @ w["beta.kernel"]), k, error)
        out = np.einsum("hkv,hk->hv", state, q) / np.sqrt(32)
        out *= w["output_norm.gain"] / np.sqrt(np.mean(out * out, axis=1, keepdims=True) + 1e-6)
        outputs.append(out.ravel() * gate @ w["output.kernel"])
    return np.array(outputs)


@pytest.mark.parametrize("attention", ["gdn", "kda"])
def test_packed_documents_each_match_a_float64_loop(attention):
    layer = make_model(attention).blocks[0].attention
    weights = {name: np.asarray(x, np.float64) for name, x in named_arrays(layer).items()}
    ids = np.repeat([1, 2, 3], [37, 51, 40])[None]
    out, pull_back = jax.vjp(lambda x: call(layer, x, ids)[0], X)
    for document in (1, 2, 3):
        expected = float64_layer(weights, X[ids == document], attention == "kda")
        assert_close(np.asarray(out)[ids == document], expected, 1e-5)
    gradient = np.asarray(pull_back(out * (ids == 2)[..., None])[0])
    assert gradient[ids == 2].all()
    assert not gradient[ids != 2].any()


def test_padding_on_either_side_leaves_the_state_and_the_convolution_alone():
    model, tokens = make_model("kda"), random_tokens(1, 9)
    expected = kvlab.prefill(model, tokens, model.init_cache(1, 0))
    for sides in ((5, 0), (0, 5)):
        padded = np.pad(tokens, ((0, 0), sides), constant_values=1000)
        actual = kvlab.prefill(model, padded, model.init_cache(1, 0), np.int32(padded != 1000))
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), actual, expected)


def test_pieces_give_the_outputs_and_gradients_of_one_call():
    layer = make_model("kda").blocks[0].attention

    def run(x, cuts):
        cache, outputs = layer.init_cache(1, 0), []
        for piece in jnp.split(x, cuts, axis=1):
            out, cache = call(layer, piece, ones(piece), cache)
            outputs.append(out)
        out = jnp.concatenate(outputs, axis=1)
        return jnp.sum(out * X[:, -70:]), out

    gradient = jax.jit(jax.grad(run, has_aux=True), static_argnums=1)
    pieces, whole = gradient(X[:, :70], (1, 3, 67)), gradient(X[:, :70], ())
    assert_close(pieces[0], whole[0], 1e-4)
    assert_close(pieces[1], whole[1], 1e-5)


def test_a_bf16_model_keeps_slow_decay():
    layer = make_model("gdn", dtype="bfloat16").blocks[0].attention
    never_writes_and_decays_by_a_thousandth = {
        "beta.kernel": jnp.full((40, 4), -10.0),
        "decay_input.kernel": jnp.zeros((40, 4)),
        "decay.log_rate": jnp.zeros(4),
        "decay.bias": jnp.full(4, np.log(np.expm1(0.001))),
    }
    layer = with_arrays(layer, named_arrays(layer) | never_writes_and_decays_by_a_thousandth)
    x, cache = jnp.ones((1, 1, 40), jnp.bfloat16), layer.init_cache(1, 0)
    cache = cache._replace(state=jnp.ones_like(cache.state))
    cache = jax.lax.fori_loop(0, 1000, lambda _, cache: call(layer, x, ones(x), cache)[1], cache)
    np.testing.assert_allclose(cache.state, 0.367879, rtol=1e-4)
