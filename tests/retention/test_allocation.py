"""Budgets by layer and head, against the NumPy policies with budgets worked out by hand."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest

import kvlab
from kvlab.errors import KvlabError
from kvlab.retention.budgets import head_budgets, normalised
from tests.kernels_pallas.support import assert_close
from tests.retention import oracle
from tests.retention.test_policies import TOKENS, follow, model_of
from tests.support import forward, random_model, small_config

pytestmark = pytest.mark.slow

WEIGHTS = [[0, 5], [1, 2]]  # their mean is 2


@dataclass(frozen=True, kw_only=True)
class UnevenH2O(kvlab.H2O):
    def budget_shares(self, model):
        return WEIGHTS


class UnevenRun(oracle.Run):
    """When any head is full, each is cut to `keep` fewer tokens than its own budget."""

    def make_room(self):
        now, each = len(self.fed), [*zip(self.layers, self.budget, strict=True)]
        if not any(np.any([*map(len, layer.kept)] >= np.array(sizes)) for layer, sizes in each):
            return
        for layer, sizes in each:
            for group, kept in enumerate(layer.kept):
                if len(kept) > sizes[group] - self.keep:
                    scores = dict(zip(kept, self.score(layer, group, now, self), strict=True))
                    safe = {t for t in kept if t < self.first or t >= now - self.window}
                    best = sorted(kept, key=lambda t: (t in safe, scores[t], t))
                    layer.kept[group] = sorted(best[len(best) + self.keep - sizes[group] :])


# H2O protects 8 tokens and frees 1, which leaves 7 to divide.
@pytest.mark.parametrize(
    ("policy", "score", "budgets", "window", "freed", "chunk"),
    [
        (UnevenH2O(budget=16, allocation="head"), oracle.h2o, [[9, 26], [12, 16]], 8, 1, 6),
        (UnevenH2O(budget=16, allocation="layer"), oracle.h2o, [[17, 17], [14, 14]], 8, 1, None),
    ],
)
def test_each_head_keeps_its_own_budget_in_arrays_of_that_size(
    policy, score, budgets, window, freed, chunk
):
    model, lengths = model_of("gqa"), [1, 20, 41]
    logits, cache = follow(model, policy, lengths, chunk)
    for row, length in enumerate(lengths):
        run = UnevenRun(model, score, budgets, 0, window, freed, 2)
        assert_close(logits[row], run.follow(TOKENS[row], length, chunk), 2e-5, f"row {row}")
        for layer, slots in zip(run.layers, cache.layers, strict=True):
            held = np.where(slots.filled_by_head, slots.token_positions, -1)[row]
            assert [sorted(x[x >= 0]) for x in held] == layer.kept
    reported = np.array([np.resize(x, 2) for x in cache.head_bytes])
    if policy.allocation == "head":  # a key, a value, a position, a token, and H2O's mass
        np.testing.assert_array_equal(reported, np.array(budgets) * (2 * 16 * 4 + 3 * 4))


def test_a_users_loop_frees_each_heads_spare_slots():
    model, policy = model_of("gqa"), UnevenH2O(budget=16, allocation="head")
    logits, cache = kvlab.prefill(model, TOKENS[:, :32], model.init_cache(3, 32, policy=policy))
    assert [x.head_capacities for x in cache.layers] == [(9, 26), (12, 16)]
    assert_close(logits, forward(model, TOKENS[:, :32])[:, -1], 1e-5)


def test_batching_a_document_and_int4_leave_each_answer_as_it_is_alone():
    model = random_model(small_config(attention="gqa", num_layers=1, vocab_size=257))
    policy = kvlab.H2O(budget=44, allocation="head")
    document, questions = np.tile(TOKENS[0], 2), [TOKENS[1, :9], TOKENS[2, :3], TOKENS[1, 5:25]]
    options = {"policy": policy, "cache_dtype": "int4", "document": document, "logprobs": True}
    limits = [30, 4, 20]
    together = kvlab.generate(model, questions, max_new_tokens=limits, batch_size=2, **options)
    alone = kvlab.generate(
        model, questions, max_new_tokens=limits, batch_size=1, return_cache=True, **options
    )
    for found, wanted in zip(together.outputs, alone.outputs, strict=True):
        assert found.tokens == wanted.tokens
        np.testing.assert_allclose(found.logprobs, wanted.logprobs, atol=1e-3)
    sizes = [x for layer in alone.cache.layers for x in layer.head_capacities]
    assert len(set(sizes)) > 1
    assert 43 <= np.mean(sizes) <= 44
    assert alone.cache_bytes <= alone.cache.nbytes // 3 < 1.05 * alone.cache_bytes


def test_a_later_turn_counts_only_what_each_head_holds():
    model, options = model_of("gqa"), {"max_new_tokens": 30, "return_cache": True}
    policy = UnevenH2O(budget=8, window=2, beyond_prompt=True, allocation="head")
    first = kvlab.generate(model, [TOKENS[0, :4]], policy=policy, **options).cache
    assert [x.lengths.tolist() for x in first.layers] == [[[3, 25]], [[7, 12]]]
    second = kvlab.generate(model, [TOKENS[1, :2]], cache=first, max_new_tokens=2)
    # Three more tokens are fed. The head with no share stays at 3.
    slots, slot_bytes = 3 + 28 + 10 + 15, 2 * 16 * 4 + 3 * 4
    assert second.cache_bytes == 4 + 6 + 2 * 2 * 4 + slots * slot_bytes  # with the rows' counters


@pytest.mark.parametrize(
    "settings", [{"budget": 300}, {"budget": 300, "keep_prompt": True}, {"budget": 0.3}]
)
def test_the_mean_is_the_budget_on_the_host_and_the_device(settings):
    weights = dict(enumerate(np.random.default_rng(0).exponential(size=(30, 3))))
    shares, lengths = (
        normalised(weights, dict.fromkeys(weights, True), 30),
        np.array([90, 250, 1 << 20]),
    )
    policy = kvlab.SnapKV(**settings)
    budgets, wanted = head_budgets(policy, shares, lengths), policy.limits(lengths)[0]
    np.testing.assert_array_equal(
        budgets, jax.jit(lambda x: head_budgets(policy, shares, x))(lengths)
    )
    assert np.all((0.999 * wanted - 1 <= budgets.mean((1, 2))) & (budgets.mean((1, 2)) <= wanted))


def test_heads_that_share_a_row_share_a_budget():
    shares = normalised({0: [1, 3], 2: [2]}, {0: False, 2: False}, 3)
    assert shares == ((1024,), (0,), (1024,))


@pytest.mark.parametrize(
    ("policy", "attention", "message"),
    [
        (kvlab.StreamingLLM(budget=16, allocation="head"), "gqa", "Use --allocation uniform"),
        (UnevenH2O(budget=16, allocation="head"), "mla", r"of shapes \[\(1,\)\]"),
    ],
)
def test_refusals(policy, attention, message):
    with pytest.raises(KvlabError, match=message):
        model_of(attention).init_cache(1, 1, policy=policy)
