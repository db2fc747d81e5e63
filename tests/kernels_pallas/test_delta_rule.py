import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvlab.kernels_pallas import gated_delta_rule
from kvlab.kernels_pallas.delta_rule import pair_scores
from tests.kernels_pallas.delta_rule_oracle import BF16, check, make_inputs
from tests.kernels_pallas.support import (
    IMPLEMENTATIONS,
    assert_close,
    interpreted,
    runnable,
    variants,
)

both_decays = pytest.mark.parametrize("per_channel", [True, False], ids=["kda", "gdn"])
kda_in_the_kernels = pytest.mark.parametrize(
    ("implementation", "per_channel"), variants(True, False), indirect=["implementation"]
)


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    with runnable(request.param):
        yield request.param


def test_matches_values_worked_by_hand(implementation):
    ones = np.ones((1, 3, 1, 1), np.float32)
    v = ones * np.array([1, 2, 3], np.float32)[:, None, None]
    half = 0.5 * ones[..., 0]
    out, _ = gated_delta_rule(ones, ones, v, np.log(half), half, implementation=implementation)
    np.testing.assert_allclose(out.ravel(), [0.5, 1.125, 1.78125], rtol=1e-6)


@both_decays
def test_is_exact_at_any_decay(implementation, per_channel):
    inputs = make_inputs(129, per_channel=per_channel)
    g = inputs["g"]
    alternating = np.broadcast_to(np.resize([0.0, -20.0], g.shape[-1]), g.shape)
    for decay in (g, -1.5, -2.0, -5.0, -20.0, -100.0, alternating):
        check(implementation, inputs | {"g": np.full_like(g, decay)})
    rare_resets = np.where(np.random.default_rng(0).uniform(size=g.shape) < 0.05, -np.inf, g)
    check(implementation, inputs | {"g": rare_resets.astype(np.float32)})


def test_gradients_over_one_chunk_of_strong_decay(implementation):
    inputs = make_inputs(64)
    inputs["g"][:] = -2
    check(implementation, inputs)


@pytest.mark.parametrize(  # 550 tokens are two steps of a TPU's grid
    ("implementation", "time"), variants(550, 1, 63, 64, 65), indirect=["implementation"]
)
def test_lengths_around_the_chunk_size(implementation, time):
    check(implementation, make_inputs(time, heads=1), gradients=False)


def test_padding_to_a_chunk_adds_no_decay(implementation):
    inputs = make_inputs(63, heads=1)
    inputs["beta"][:], inputs["g"][:], inputs["initial_state"][:] = 0, -0.01, 1
    _, state = gated_delta_rule(**inputs, implementation=implementation)
    np.testing.assert_allclose(state, 0.532592, rtol=1e-5)


@both_decays
def test_segments_and_padding_anywhere(implementation, per_channel):
    ids = np.array(
        [
            np.repeat([1, 2, 3], [37, 51, 40]),
            np.repeat([0, 7, 0, 7, 2, 7, 0], [5, 20, 9, 30, 1, 58, 5]),
            np.repeat([0, 4], [70, 58]),
            np.zeros(128, int),
        ]
    )
    inputs = make_inputs(128, per_channel=per_channel, batch=4, heads=1)
    for name in ("q", "k", "v", "beta"):
        inputs[name][ids == 0] = 1000
    check(implementation, inputs, ids)


@kda_in_the_kernels
def test_no_gradient_crosses_documents(implementation, per_channel):
    time = 550 if implementation == "xla" else 128  # long enough for its spans
    inputs = make_inputs(time, per_channel=per_channel, heads=1)
    ids = np.repeat([1, 2, 3], [37, 51, time - 88])[None]

    def second_loss(inputs):
        out, _ = gated_delta_rule(**inputs, segment_ids=ids, implementation=implementation)
        return jnp.sum(out[:, 37:88] ** 2)

    grads = jax.jit(jax.grad(second_loss))(inputs)
    assert not grads.pop("initial_state").any()
    for name, grad in grads.items():
        assert not grad[:, :37].any(), name
        assert grad[:, 37:88].any(), name


@both_decays
def test_documents_across_the_spans_of_a_long_row(per_channel):
    ids = np.array([np.repeat([0, 1, 2, 0, 2, 3], [70, 58, 100, 90, 130, 102]), np.ones(550, int)])
    check("xla", make_inputs(550, per_channel=per_channel, batch=2, heads=1), ids)


def test_spans_on_either_side_of_mild_decay():
    inputs = make_inputs(550, heads=1)
    sudden = np.full_like(inputs["g"], -0.01)
    sudden[:, ::16] = -79
    last_span_strong = np.where(np.arange(550)[:, None, None] < 512, inputs["g"], -100)
    for decay in (-4.99, -5.01, -20, sudden, last_span_strong):
        check("xla", inputs | {"g": np.full_like(sudden, decay)})


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU works in spans")
def test_only_mild_decay_skips_the_levels(monkeypatch):
    monkeypatch.setattr(pair_scores, "forward", lambda q, *_: jnp.full((len(q), len(q)), jnp.nan))
    inputs = make_inputs(513, heads=1, key=22)  # a width that no other test compiles
    for decay, skipped in ((-4.99, True), (-5.01, False)):
        out, _ = gated_delta_rule(**inputs | {"g": np.full_like(inputs["g"], decay)})
        assert np.isfinite(out).all() == skipped


@both_decays
@interpreted("gpu")
def test_wide_heads_are_split_among_a_gpus_programs(per_channel):
    check("gpu", make_inputs(40, per_channel=per_channel, batch=2, key=128, value=128))


def test_pieces_equal_one_call():
    def run(inputs, cuts):
        tokens = dict(inputs)
        state, outs = tokens.pop("initial_state"), []
        for start, end in zip((0, *cuts), (*cuts, None), strict=True):
            piece = {name: x[:, start:end] for name, x in tokens.items()}
            out, state = gated_delta_rule(**piece, initial_state=state)
            outs.append(out)
        out = jnp.concatenate(outs, axis=1)
        return jnp.sum(jnp.sin(out)) + jnp.sum(state**2), out

    run = jax.jit(jax.grad(run, has_aux=True), static_argnums=1)
    inputs = make_inputs(70, heads=1)
    (whole_grads, whole), (grads, out) = run(inputs, ()), run(inputs, (1, 3, 67))
    assert_close(out, whole, 1e-5)
    for name in grads:
        assert_close(grads[name], whole_grads[name], 1e-4, name)


@kda_in_the_kernels
def test_repeated_keys_return_the_latest_value(implementation, per_channel):
    inputs = make_inputs(129, per_channel=per_channel)
    inputs["q"] = inputs["k"] = np.broadcast_to(inputs["k"][:, :1], inputs["k"].shape)
    inputs["beta"][:], inputs["g"][:] = 1, 0
    out, _ = gated_delta_rule(**inputs, scale=1.0, implementation=implementation)
    assert_close(out, inputs["v"], 1e-5)


@kda_in_the_kernels
def test_bf16(implementation, per_channel):
    inputs = make_inputs(150, per_channel=per_channel)
    inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in "qkv"}
    check(implementation, inputs, tolerances=BF16)


@both_decays
def test_decode_step_with_a_padded_row(implementation, per_channel):
    check(implementation, make_inputs(1, per_channel=per_channel, batch=2), np.array([[1], [0]]))


def test_state_stays_float32_through_bf16_steps():
    token = jnp.ones((1, 1, 1, 32), jnp.bfloat16)
    g, beta = jnp.full((1, 1, 1), -0.001), jnp.zeros((1, 1, 1))

    def step(_, state):
        return gated_delta_rule(token, token, token, g, beta, initial_state=state)[1]

    state = jax.lax.fori_loop(0, 1000, step, jnp.ones((1, 1, 32, 32)))
    np.testing.assert_allclose(state, 0.367879, rtol=1e-4)


@pytest.mark.parametrize("name", ["k", "v", "g", "beta", "initial_state"])
def test_a_misshapen_argument_is_named(name):
    inputs = make_inputs(5)
    with pytest.raises(ValueError, match=f" {name} must be"):
        gated_delta_rule(**inputs | {name: inputs[name].swapaxes(1, 2)})
