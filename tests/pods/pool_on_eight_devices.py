"""Budgets by head and shared prefixes on a mesh. test_pool.py runs these on 8 devices."""

import re

import jax
import numpy as np
import pytest

import kvlab
from kvlab.checkpoints.models import loaded
from kvlab.inference.step import compiled_step
from tests.inference.test_layers import GREEDY, TEXT, Uneven, assert_same_outputs, deep
from tests.retention import test_summary
from tests.retention.test_pool import assert_follows_numpy


@pytest.mark.parametrize("name", ["h2o", "rkv"])  # evicting in place, and by reordering
def test_a_policy_keeps_what_its_numpy_version_keeps(name, tmp_path):
    cache = assert_follows_numpy(name, tmp_path, "data=4,tensor=2")
    assert cache.layers[0].positions.addressable_shards[0].data.shape[1] == 1


def test_a_summary_follows_the_mesh(tmp_path):
    test_summary.assert_follows_numpy(test_summary.model_of("gqa"), tmp_path, "data=4,tensor=2")


def test_eight_devices_share_unequal_heads_evenly_and_keep_the_same_tokens():
    model = deep(12, num_heads=8, gqa={"num_kv_heads": 8})
    sharded, options = (
        loaded(model, "tensor=8"),
        {"policy": Uneven(budget=48), "cache_dtype": "int8"},
    )
    found, expected = (
        kvlab.generate(x, [TEXT[0, :120]], return_cache=True, **GREEDY | options)
        for x in (sharded, model)
    )
    assert_same_outputs(found, expected, atol=2e-2)
    on_one = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(found.cache))
    assert on_one < 1.25 * expected.cache.nbytes / 8


def test_a_step_moves_no_pool_between_devices():
    model = loaded(deep(2), "data=4,tensor=2")
    cache = model.init_cache(4, 4000, policy=Uneven(budget=1000))
    step = compiled_step.lower(model, cache, np.ones((4, 1), np.int32), None, False, None)
    moves = re.findall(r".* (?:all-\w+|collective-\w+)\S*\(.*", step.compile().as_text())
    assert moves
    assert not [line for line in moves if f",{cache.layers[0].positions.shape[3]}]" in line]


def test_rows_of_a_deep_model_on_a_mesh_share_a_document():
    model, options = deep(40), GREEDY | {"document": TEXT[0, :300]}
    found, expected = (
        kvlab.generate(x, TEXT[:, :5], **options) for x in (loaded(model, "data=4,tensor=2"), model)
    )
    assert_same_outputs(found, expected)
    assert found.peak_cache_bytes < 2 * found.cache_bytes


@pytest.mark.parametrize("mesh", ["data=4,tensor=2", "context=4,tensor=2"])
def test_a_single_question_on_a_mesh_shares_its_document(mesh):
    model, options = deep(1), GREEDY | {"document": TEXT[0, :500]}
    found, expected = (
        kvlab.generate(x, TEXT[:1, :5], **options) for x in (loaded(model, mesh), model)
    )
    assert_same_outputs(found, expected)
    assert found.prefill_cache_bytes < 2 * found.cache_bytes


@pytest.mark.parametrize("full_cache", ["device", "host"])
def test_drafts_and_their_checks_follow_the_mesh(full_cache):
    model, options = deep(1), GREEDY | {"document": TEXT[0, :300]}
    policy = kvlab.Speculative(budget=32, draft=3, adapt=False, block=128, full_cache=full_cache)
    sharded = loaded(model, "data=4,tensor=2")
    found = kvlab.generate(sharded, TEXT[:, :5], policy=policy, **options)
    expected = kvlab.generate(model, TEXT[:, :5], **options)
    assert [x.tokens for x in found.outputs] == [x.tokens for x in expected.outputs]
