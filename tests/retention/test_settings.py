"""Policies' terms in one run, and their huge or odd settings."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import kvlab
from kvlab.model.building import abstract_model
from kvlab.model.cache_spec import CacheSpec
from kvlab.retention.budgets import head_budgets
from kvlab.retention.by_name import on_equal_terms
from tests.support import small_config

DYNTS = kvlab.DynTS(budget=64, predictor="unread")


def test_policies_beside_dynts_keep_the_prompt_unless_they_say_otherwise():
    h2o, unkept = kvlab.H2O(budget=64), kvlab.SnapKV(budget=64, keep_prompt=False)
    kept = kvlab.H2O(budget=64, keep_prompt=True)
    assert on_equal_terms([None, h2o, DYNTS, unkept]) == [None, kept, DYNTS, unkept]
    assert on_equal_terms([h2o, replace(DYNTS, keep_prompt=True)])[0] == kept
    evicting = kvlab.DynTS(budget=64, predictor="unread", keep_prompt=False)
    assert on_equal_terms([h2o, evicting]) == [h2o, evicting]
    with pytest.raises(kvlab.KvlabError, match="--no-keep-prompt"):
        on_equal_terms([DYNTS, kvlab.StreamingLLM(budget=64, by_slot=True)])


@pytest.mark.parametrize("budget", [10**6, 10**9, 2**30])
def test_a_heads_share_of_a_huge_budget_does_not_wrap_around(budget):
    policy = kvlab.H2O(budget=budget, window=0, beyond_prompt=True, allocation="head")
    shares, length = ((256, 1024, 3000, 60_000),), np.int32([100])
    on_host = head_budgets(policy, shares, length)
    np.testing.assert_array_equal(
        jax.jit(lambda x: head_budgets(policy, shares, x))(length), on_host
    )
    exact = [min(1 + (budget + 99) * x // 1024, 2**31) for x in shares[0]]
    np.testing.assert_allclose(on_host[0, 0], exact, rtol=1e-4)


def test_a_policys_own_limits_apply_to_each_rows_budget():
    class Halved(kvlab.H2O):
        def limits(self, prompt_length):
            budget, first, window = super().limits(prompt_length)
            return budget // 2, first, window

    policy, lengths = Halved(budget=0.5), np.int32([40, 80])
    assert head_budgets(policy, None, lengths).ravel().tolist() == [10, 20]
    assert head_budgets(policy, None, lengths, np.int32([8, 12])).ravel().tolist() == [4, 6]
    assert policy.budget == 0.5


def test_a_narrow_integer_budget_does_not_wrap_around():
    assert kvlab.H2O(budget=np.uint8(200), beyond_prompt=True).limits(100) == (300, 0, 150)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (kvlab.ExpectedAttention, {"horizon": 10**12}),
        (kvlab.ExpectedAttention, {"epsilon": 1e39}),
        (kvlab.ExpectedAttention, {"epsilon": "0.1"}),
        (kvlab.RKV, {"importance_weight": None}),
        (kvlab.SnapKV, {"window": 10**9}),
        (kvlab.StreamingLLM, {"sinks": 10**9, "by_slot": True}),
        (kvlab.StreamingLLM, {"by_slot": "false"}),
        (kvlab.H2O, {"beyond_prompt": 2}),
        (kvlab.H2O, {"budget": 1e-5}),
        (kvlab.H2O, {"budget": 0.99999}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(kind, settings):
    with pytest.raises(kvlab.KvlabError, match=next(iter(settings))):
        kind(**{"budget": 2**30} | settings)


def test_lean_slots_hold_token_ids_only_for_a_users_policy():
    class Mine(kvlab.H2O):
        pass

    model = abstract_model(small_config(attention="gqa"))
    own, users = (CacheSpec.of(model, x(budget=8), "lean4").layers[0] for x in (kvlab.H2O, Mine))
    assert users.slot_bytes == own.slot_bytes + 2 * 4
