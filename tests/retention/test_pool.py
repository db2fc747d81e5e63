"""Every policy on the pool of slots, against its NumPy version with budgets worked out by hand."""

import functools
from dataclasses import dataclass, fields

import jax
import numpy as np
import pytest

import kvlab
from kvlab.attention.cache.pool import balanced_orders, lay_out
from kvlab.inference.engine import Engine
from kvlab.inference.step import compiled_step, step
from kvlab.retention.policies.scorer import save_scorer
from tests.kernels_pallas.support import assert_close
from tests.retention import oracle
from tests.retention.test_allocation import WEIGHTS, UnevenH2O, UnevenRun
from tests.retention.test_learned import learned, random_scorer
from tests.retention.test_policies import BUDGET, LIMITS, TOKENS, model_of, policy_of
from tests.support import random_model, small_config

POLICIES = [*LIMITS, "learned"]
DOCUMENT, QUESTIONS = 20, np.array([1, 7, 19])  # tokens


def shares_of(name):
    """Their mean is 2. TOVA averages over heads, which must therefore hold the same tokens."""
    return [[1, 1], [3, 3]] if name == "tova" else WEIGHTS


def uneven(name, model, folder):
    """Returns the policy with budgets by head, its NumPy scores and its limits."""
    if name == "learned":
        save_scorer(scorer := random_scorer(model, WEIGHTS), folder)
        policy = kvlab.Learned(budget=BUDGET, predictor=folder)
        return policy, functools.partial(learned, scorer), (4, 5, 15)
    plain = policy_of(name, model)
    kind = type("Uneven", (type(plain),), {"budget_shares": lambda *_: shares_of(name)})
    settings = {x.name: getattr(plain, x.name) for x in fields(plain)} | {"allocation": "head"}
    policy = dataclass(frozen=True, kw_only=True)(kind)(**settings)
    return policy, getattr(oracle, name.replace("-", "_")), LIMITS[name]


def assert_follows_numpy(name, folder, mesh=None):
    """Reads a document alone, then a ragged batch of questions on it, and then decodes."""
    model = model_of("gqa")
    policy, score, (sinks, window, kept) = uneven(name, model, folder)
    fixed = sinks + window + BUDGET - kept
    budgets = fixed + (BUDGET - fixed) * np.array(shares_of(name)) // 2
    texts = np.hstack([np.tile(TOKENS[2, :DOCUMENT], (3, 1)), TOKENS[:, DOCUMENT:]])
    ends, rows = DOCUMENT + QUESTIONS, np.arange(3)

    engine = Engine.of(model, policy=policy, mesh=mesh)
    document = engine.prefill([texts[0, :DOCUMENT]]).cache
    questions = [x[DOCUMENT:end] for x, end in zip(texts, ends, strict=True)]
    capacity = engine.decoding_capacity(ends, 50)
    logits, cache, _ = engine.prefill(questions, capacity, prefix=document, rows=0 * rows)
    history = [logits]
    for index in ends + np.arange(50 - ends.min())[:, None]:
        tokens, real = texts[rows, np.minimum(index, 49), None], (index < 50)[:, None]
        logits, cache = step(engine.model, cache, tokens, real)
        history.append(logits)

    assert [x.head_capacities for x in cache.layers] == [*map(tuple, budgets)]
    for row, end in enumerate(ends):
        run = UnevenRun(model, score, budgets, sinks, window, BUDGET - kept, 2)
        expected = run.follow(texts[row], end, chunk=DOCUMENT)
        assert_close(np.array(history)[: 51 - end, row], expected, 2e-5, f"row {row}")
        for layer, slots in zip(run.layers, cache.layers, strict=True):
            held = np.array(jax.jit(lambda x: (x.token_positions + 1) * x.filled_by_head)(slots))
            assert [sorted(x[x > 0] - 1) for x in held[row]] == layer.kept
    return cache


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_keeps_what_its_numpy_version_keeps(name, tmp_path):
    assert_follows_numpy(name, tmp_path)


def test_heads_get_aligned_blocks_that_do_not_overlap_and_shards_are_balanced():
    shares = np.random.default_rng(0).exponential(size=(32, 8)) + 0.2
    shares[:, 3] *= 4  # one head matters most in every layer
    sizes = (500 * shares / shares.mean()).astype(int)
    orders = balanced_orders(shares, 8)
    layout = lay_out([*map(tuple, sizes)], orders, 8)
    used = np.zeros((8, layout.slots), int)
    for offsets, capacities, order in layout.placements:
        for shard, head in enumerate(order):
            used[shard, offsets[head] :][: capacities[head]] += 1
            assert offsets[head] % layout.block == 0
            assert offsets[head] + layout.longest <= layout.slots
    assert (layout.block, used.max(), used.sum()) == (32, 1, sizes.sum())
    assert layout.slots < 1.25 * sizes.sum() / 8


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", ["int8", "bfloat16"])
def test_a_step_does_not_copy_the_pool(cache_dtype):
    class Deep(UnevenH2O):
        def budget_shares(self, model):
            return WEIGHTS * 4

    model = random_model(small_config(attention="gqa", num_layers=8, head_dim=128))
    policy = Deep(budget=2048, allocation="head")
    cache = jax.eval_shape(
        lambda: model.init_cache(2, 8192, policy=policy, cache_dtype=cache_dtype)
    )
    token = np.ones((2, 1), np.int32)
    compiled = compiled_step.lower(model, cache, token, token, False, None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 3
