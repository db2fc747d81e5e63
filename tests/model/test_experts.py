import jax
import numpy as np
import pytest

import kvlab
from kvlab.model.building import abstract_model
from kvlab.model.moe.router import balance_loss
from kvlab.model.weights import named_arrays
from tests.kernels_pallas.support import assert_close
from tests.support import TEXT, random_model, random_tokens, small_config, trainable_config

pytestmark = pytest.mark.slow

MOE = {"num_experts": 8, "top_k": 3, "width": 12}


def test_a_sigmoid_router_with_groups_and_a_gated_shared_expert_matches_a_float64_loop():
    moe = {
        "router": "sigmoid",
        "num_groups": 2,
        "scale": 2.5,
        "shared_width": 9,
        "shared_gate": True,
    }
    layer = random_model(small_config(num_layers=1, moe=MOE | moe)).blocks[0].mlp
    w = {name: np.asarray(x, np.float64) for name, x in named_arrays(layer).items()}
    x = np.random.default_rng(0).normal(size=(2, 9, 40)).astype(np.float32)

    def sigmoid(y):
        return 1 / (1 + np.exp(-y))

    def swiglu(token, gate, up, down):
        return (token @ gate * sigmoid(token @ gate) * (token @ up)) @ down

    def expected(token):
        scores = sigmoid(token @ w["router.projection"])
        merit = (scores + w["router.correction"]).reshape(2, 4)
        group = np.sort(merit)[:, -2:].sum(axis=1).argmax()
        chosen, parts = 4 * group + np.argsort(merit[group])[-3:], ("gate", "up", "down")
        outs = [swiglu(token, *(w[f"experts.{n}_kernel"][e] for n in parts)) for e in chosen]
        shared = swiglu(token, *(w[f"shared.{n}.kernel"] for n in parts))
        routed = 2.5 * scores[chosen] / scores[chosen].sum() @ np.array(outs)
        return routed + sigmoid(token @ w["shared_gate.kernel"]) * shared

    out = jax.jit(lambda layer, x: layer(x, layer.router(x, np.ones((2, 9), bool))))(layer, x)
    assert_close(out, np.apply_along_axis(expected, 2, x), 1e-5)


def test_routes_are_tapped_in_the_callers_order_and_padding_has_none():
    model = random_model(small_config(moe=MOE | {"dense_layers": [0]}))
    tokens = np.stack([np.roll(random_tokens(9), shift) for shift in (0, 3)])
    ids = np.array([[1] * 6 + [0] * 3, [0] * 3 + [1] * 6])
    taps = jax.jit(lambda: model.hidden_states(tokens, ids, taps=["routes"]).taps)()
    assert {name: list(layers) for name, layers in taps.items()} == {"routes": [1]}
    routes = np.asarray(taps["routes"][1])
    np.testing.assert_array_equal(routes[0, :6], routes[1, 3:])
    np.testing.assert_array_equal((routes == -1).all(axis=-1), ids == 0)


def test_the_balance_loss_by_hand():
    even, collapsed = [[0.5, 0.5], [0.5, 0.5], [1, 0]], [[0.9, 0.1], [0.7, 0.3], [0, 1]]
    experts = np.array([[[0], [1], [-1]], [[0], [0], [-1]]])
    np.testing.assert_allclose(balance_loss(np.array([even, collapsed]), experts), [1, 1.6], 1e-6)


def test_a_mixture_trains_and_the_balance_loss_evens_its_routing(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    config = trainable_config(moe=MOE | {"top_k": 1}, train={"steps": 60, "val_every": 60})
    free, balanced = (
        kvlab.fit(config, tmp_path, settings={"moe.balance_weight": weight}) for weight in (0, 0.3)
    )
    imbalance = [
        np.mean([x["balance_loss"] for x in run.metrics[-20:]]) for run in (free, balanced)
    ]
    assert imbalance[1] - 1 < (imbalance[0] - 1) / 2
    assert balanced.val_loss < 2


def test_the_kimi_linear_preset_has_the_published_size():
    size = kvlab.model_size(kvlab.preset("kimi-linear-48b", dtype="bfloat16"))
    assert size.params == pytest.approx(49.1e9, rel=0.002)
    assert size.cache_bytes_per_token == 7 * 2 * (512 + 64)


def test_a_forward_pass_needs_no_more_scratch_memory_with_more_layers():
    def scratch(layers):
        model = abstract_model(kvlab.preset("tiny-moe", num_layers=layers))
        hidden = jax.jit(lambda model, tokens: model.hidden_states(tokens).hidden)
        compiled = hidden.lower(model, jax.ShapeDtypeStruct((64, 64), "int32")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(6) < 1.2 * scratch(2)
