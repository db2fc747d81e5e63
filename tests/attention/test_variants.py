"""What every variant must do. A new one needs only a line in CASES."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import kvlab
import tests.plugin  # noqa: F401
from kvlab.attention import rotate
from kvlab.attention.base import VARIANTS
from kvlab.attention.grouped import GQA
from kvlab.model.weights import named_arrays, with_arrays
from kvlab.retention.state import empty_layer
from tests.kernels_pallas.support import assert_close
from tests.support import forward, random_model, random_tokens, small_config

LRKV = (16 + 6 * 4) + (16 + 6 * 5)
STATE = 4 * 10 * 14 + 3 * (2 * 2 * 10 + 4 * 14)  # the recurrence's, and the convolution's
FACTORED, ONE = {"rotary": "factored"}, {"num_layers": 1}
EVERY_OPTION = {
    "rope_share": 0.5,
    "rope_scaling": {"kind": "yarn", "factor": 8, "original_context": 64},
    "attention_gate": True,
    "attention_scale": 0.3,
    "biases": ["qkv", "output", "mlp"],
    "norm": "layer",
}
# Settings, cached values per token, and values of fixed state; both summed over layers.
CASES = {
    "mha": ({"attention": "mha", **ONE}, 2 * 6 * 16, 0),
    "mqa": ({"attention": "mqa", "positions": "learned", **ONE}, 2 * 16, 0),
    "gqa": ({"attention": "gqa", "qk_norm": True, "mlp": "swiglu", **ONE}, 2 * 2 * 16, 0),
    "mla": ({"attention": "mla", **ONE}, 20 + 8, 0),
    "mla-normed": (
        {"attention": "mla", "qk_norm": True, "mla": {"query_latent": 18}, **ONE},
        20 + 8 + 6,
        0,
    ),
    "lrkv": ({"attention": "lrkv", **ONE}, LRKV, 0),
    "lrkv-normed": ({"attention": "lrkv", "qk_norm": True, **ONE}, LRKV, 0),
    "lrkv-factored-normed": (
        {"attention": "lrkv", "lrkv": FACTORED, "qk_norm": True, **ONE},
        LRKV + 6,
        0,
    ),
    "lrkv-unrotated-normed": (
        {"attention": "lrkv", "positions": "none", "qk_norm": True, **ONE},
        LRKV + 6,
        0,
    ),
    "lrkv-whole-keys": (
        {"attention": "lrkv", "lrkv.whole_keys": True, "qk_norm": True, **ONE},
        6 * 16 + (16 + 6 * 5),
        0,
    ),
    "lrkv-by-layer": (
        {
            "attention": "lrkv",
            "lrkv": {"key_rank": [0, 7], "value_rank": [3, 0], "num_kv_heads": 2},
        },
        4 * 16 + 2 * (7 + 3),
        0,
    ),
    "lrkv-with-every-option": ({"attention": "lrkv", **EVERY_OPTION, **ONE}, LRKV, 0),
    "gdn": ({"attention": "gdn", **ONE}, 0, STATE),
    "kda": ({"attention": "kda", "delta": {"gate_bound": -5}, **ONE}, 0, STATE),
    "kimi-linear": ({"attention": "kimi-linear"}, 20 + 8, STATE),
    "tied": ({"attention": "tied", **ONE}, 6 * 16, 0),
}
TIME = 21
TOKENS, WHOLE = random_tokens(3, TIME), np.ones((3, TIME), np.int32)


@functools.cache
def model_of(name):
    return random_model(small_config(**CASES[name][0]))


# A worker keeps a case's tests together, so that each function compiles once.
def marks_of(name):
    is_common = name in ("gqa", "mla", "lrkv", "kda")
    return [pytest.mark.xdist_group(name), *[pytest.mark.slow] * (not is_common)]


@pytest.fixture(params=[pytest.param(name, marks=marks_of(name)) for name in CASES])
def case(request):
    return request.param


@pytest.fixture
def model(case):
    return model_of(case)


def alone(model, document):
    """A document's logits from the front of a row. What follows it cannot matter."""
    tokens = TOKENS.copy()
    tokens[0, : len(document)] = document
    return np.asarray(forward(model, tokens, WHOLE))[0, : len(document)]


def test_every_variant_has_a_case():
    built_in = {name for name, x in VARIANTS.items() if x.__module__.startswith("kvlab.")}
    assert {"mha", "kda"} <= built_in <= CASES.keys()


def test_a_token_changes_later_logits_and_no_earlier_ones(model):
    changed = TOKENS.copy()
    changed[:, 12] = (changed[:, 12] + 1) % 37
    before, after = (np.asarray(forward(model, x, WHOLE)) for x in (TOKENS, changed))
    np.testing.assert_allclose(after[:, :12], before[:, :12], atol=1e-5)
    assert np.abs(after - before)[:, 13:].max() > 1e-2


def test_padding_anywhere_changes_nothing(model):
    ids = WHOLE.copy()
    ids[0, :5], ids[1, -5:], ids[2, 7:12] = 0, 0, 0
    logits = np.asarray(forward(model, np.where(ids, TOKENS, 1000), ids))
    for row, real in enumerate(ids != 0):
        assert_close(logits[row, real], alone(model, TOKENS[row, real]), 1e-5)
    assert not logits[ids == 0].any()


def test_packed_documents_equal_separate_runs(model):
    ids = np.tile(np.repeat([7, 2, 9, 0], [6, 1, 12, 2]).astype(np.int32), (3, 1))
    logits = np.asarray(forward(model, TOKENS, ids))
    for document in (7, 2, 9):
        inside = ids[1] == document
        assert_close(logits[1, inside], alone(model, TOKENS[1, inside]), 1e-5)


def test_cached_decoding_equals_the_full_pass(model):
    """Two pieces of prompt, of unequal lengths and padded on either side, then single steps."""
    full, rows = np.asarray(forward(model, TOKENS, WHOLE)), np.arange(3)
    cache, read = model.init_cache(3, TIME + 3), np.zeros(3, int)
    for piece in ([[1] * 7, [0] * 5 + [1] * 2, [1] * 4 + [0] * 3], [[1] * 7, [1] + [0] * 6] * 2):
        ids = np.array(piece[:3], np.int32)
        tokens = TOKENS[rows[:, None], read[:, None] + ids.cumsum(axis=1) - 1]
        logits, cache = kvlab.prefill(model, tokens, cache, ids)
        read += ids.sum(axis=1)
        assert_close(logits, full[rows, read - 1], 1e-5, "prefill")
    for _ in range(6):
        logits, cache = kvlab.decode_step(model, TOKENS[rows, read], cache)
        assert_close(logits, full[rows, read], 1e-5, "decode")
        read += 1


def test_the_cache_is_the_size_of_its_formula(case, model):
    _, per_token, state = CASES[case]
    size = kvlab.model_size(model.config)
    assert (size.cache_bytes_per_token, size.state_bytes) == (4 * per_token, 4 * state)
    slotted = sum(name not in ("gdn", "kda") for name in model.config.layer_variants)
    positions_and_lengths = slotted * (50 + 1) + 1
    cache = jax.eval_shape(lambda: model.init_cache(3, 50))
    assert cache.nbytes == 3 * 4 * (50 * per_token + state + positions_and_lengths)


DIFFERENTIATED = (
    "gqa",
    "mla-normed",
    "lrkv-with-every-option",
    "lrkv-factored-normed",
    "gdn",
    "kda",
)


@pytest.mark.parametrize("case", [pytest.param(x, marks=marks_of(x)) for x in DIFFERENTIATED])
def test_gradients_match_finite_differences(model):
    ids = np.tile(np.repeat([1, 2, 0], [8, 11, 2]).astype(np.int32), (3, 1))
    rng = np.random.default_rng(0)
    weights, probe = named_arrays(model), rng.normal(size=(3, TIME, 37)).astype(np.float32)
    gradients = jax.jit(jax.grad(lambda model: jnp.sum(model(TOKENS, ids) * probe)))(model)
    for name, gradient in named_arrays(jax.device_get(gradients)).items():
        norm = np.linalg.norm(gradient)
        assert norm > 0, name
        step = min(4e-3, 0.5 / norm)  # shorter where it is steep, to stay clear of curvature
        up, down = (
            np.asarray(forward(with_arrays(model, weights | {name: moved}), TOKENS, ids))
            for moved in (np.asarray(weights[name]) + s * gradient / norm for s in (step, -step))
        )
        slope = np.sum((up - down) * probe, dtype=np.float64) / (2 * step)
        assert slope == pytest.approx(norm, rel=0.01, abs=0.02), name


def test_bf16_keeps_float32_logits_and_weights_and_halves_the_slots(case):
    settings, per_token, _ = CASES[case]
    config = small_config(**settings, dtype="bfloat16")
    model = random_model(config)
    logits, cache = jax.eval_shape(kvlab.prefill, model, TOKENS, model.init_cache(3, TIME))
    logits, after = jax.eval_shape(kvlab.decode_step, model, TOKENS[:, 0], cache)
    assert logits.dtype == jnp.float32
    assert jax.tree.leaves(after) == jax.tree.leaves(cache)
    assert kvlab.model_size(config).cache_bytes_per_token == 2 * per_token


def test_heads_of_a_subclass_that_rotates_as_it_expands_keep_their_tokens_positions():
    class RotatesLate(GQA):
        def expand(self, entries, positions):
            return rotate(entries["key"], positions, self.config.rope), entries["value"]

    layer = RotatesLate(small_config().layer(0, "float32"), nnx.Rngs(0))
    cache, _ = empty_layer(layer, 1, 8, kvlab.KeyDiff(budget=8), None)
    assert cache.token_positions.shape[1] == cache.positions.shape[1] == 1
