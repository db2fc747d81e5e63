import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import kvlab
from kvlab.attention import register
from kvlab.kernels_pallas import interpret
from kvlab.model import losses
from kvlab.model.building import for_inference
from kvlab.model.weights import named_arrays
from tests.kernels_pallas.support import assert_close, need_triton
from tests.support import forward, random_model, random_tokens, small_config

VARIANTS = ["mha", "mqa", "gqa", "mla", "lrkv", "gdn", "kda", "gdn-h", "kimi-linear"]
TOKENS = random_tokens(2, 12)


@pytest.mark.parametrize(
    ("preset", "params"),
    [("tiny", 0.56e6), ("lrkv-128m", 128e6), ("lrkv-1.2b", 1.2e9), ("lrkv-6.3b", 6.3e9)],
)
def test_a_preset_has_about_the_same_parameters_in_every_variant(preset, params):
    """Layers of one kind are alike, so one stands for all."""
    layers = kvlab.preset(preset).num_layers
    counts = []
    for variant in VARIANTS[:7]:
        config = kvlab.preset(preset, attention=variant, num_layers=1)
        table = config.vocab_size * config.width
        counts.append(table + layers * (kvlab.model_size(config).params - table))
    assert counts[0] == pytest.approx(params, rel=0.06)
    assert max(counts) / min(counts) < 1.03


def test_the_papers_lrkv_caches_808_values_where_mha_caches_1536():
    for variant, values in (("lrkv", 808), ("mha", 1536)):
        config = kvlab.preset("lrkv-128m", attention=variant, dtype="bfloat16")
        assert kvlab.model_size(config).cache_bytes_per_token == 12 * 2 * values


@pytest.mark.parametrize("accelerator", ["tpu", "gpu"])
@pytest.mark.slow
def test_layers_give_the_same_logits_on_an_accelerators_kernels(accelerator):
    model = random_model(small_config(attention=["kda", "lrkv", "mla"], num_layers=3))
    expected = forward(model, TOKENS)
    if accelerator == "gpu":
        need_triton()
    with interpret(accelerator):
        logits, cache = kvlab.prefill(model, TOKENS[:, :-1], model.init_cache(2, 16))
        step = jax.jit(kvlab.decode_step).trace(model, TOKENS[:, -1], cache)
        assert str(step.jaxpr).count("pallas_call") >= 3
        last, _ = kvlab.decode_step(model, TOKENS[:, -1], cache)
    assert_close(np.stack([logits, last], axis=1), expected[:, -2:], 1e-5)


def test_bf16_is_close_to_float32():
    config = small_config(attention=["kda", "lrkv", "mla"], num_layers=3)
    expected = forward(random_model(config), TOKENS)
    model = for_inference(random_model(dataclasses.replace(config, dtype="bfloat16")))
    logits, cache = kvlab.prefill(model, TOKENS[:, :-1], model.init_cache(2, 16))
    last, _ = kvlab.decode_step(model, TOKENS[:, -1], cache)
    assert_close(np.stack([logits, last], axis=1), expected[:, -2:], 0.05)


def test_variants_start_from_the_same_weights_outside_attention():
    first, second = (
        named_arrays(kvlab.build(small_config(attention=name, num_layers=1), seed=3))
        for name in ("mha", "mqa")
    )
    for name in ("embedding", "blocks.0.mlp.up.kernel"):
        np.testing.assert_array_equal(first[name], second[name])


def test_a_model_trains_in_a_users_own_nnx_loop():
    model = kvlab.build(small_config(num_layers=1))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    def loss(model):
        logits = model(TOKENS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    history = [step(model, optimizer) for _ in range(20)]
    assert history[-1] < history[0] / 4


def test_losses_in_blocks_equal_the_whole_softmax(monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 1)
    model, targets = random_model(small_config()), random_tokens(3, 100)
    hidden = np.random.default_rng(0).normal(size=(3, 100, 40)).astype(np.float32)
    logits = np.float64(hidden) @ np.float64(model.embedding[...]).T
    chosen = np.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    expected = np.log(np.exp(logits).sum(axis=-1)) - chosen
    assert_close(losses.token_losses(model, hidden, targets), expected, 1e-5)


@pytest.mark.parametrize("time", [5, 100])
def test_the_total_loss_has_the_whole_softmaxs_gradients(monkeypatch, time):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 1)
    model, targets = random_model(small_config(logit_divisor=2.0)), random_tokens(3, time)
    hidden = np.random.default_rng(0).normal(size=(3, time, 40)).astype(np.float32)
    scored = targets % 3 != 0

    def plain(model, hidden):
        logits = hidden @ model.embedding[...].T / 2
        return 3 * jnp.sum(
            scored * optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        )

    def ours(model, hidden):
        return 3 * losses.total_loss(model, hidden, targets, scored)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(model, hidden) for f in (ours, plain))
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_close(x, y, 1e-5)
    assert_close(ours(model, hidden), expected[0], 1e-5)
    # The logits and their two gradients, and no recomputation.
    assert str(jax.make_jaxpr(jax.grad(ours, (0, 1)))(model, hidden)).count("dot_general") == 3


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (TOKENS[0], r"\[batch, time\]"),
        (TOKENS / 1, "integers"),
        ([[1, 37]], "37 is outside the vocabulary"),
        ([[-1]], "-1 is outside the vocabulary"),
        (random_tokens(1, 33), "learned 32 positions"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        random_model(small_config(positions="learned"))(tokens)


def test_a_bad_id_under_jit_gives_nan_and_not_another_tokens_logits():
    logits = forward(random_model(small_config(num_layers=1)), np.array([[37], [-1], [5]]))
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["mha", "kimi-linear", "../up"])
def test_a_variant_cannot_take_a_used_or_unsafe_name(name):
    with pytest.raises(kvlab.KvlabError, match=name):
        register(name)(type("Mine", (), {}))
