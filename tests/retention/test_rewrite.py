"""Policies that rewrite the slots that stay, against NumPy."""

# ruff: noqa: F811  (fixtures are imported)

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.errors import KvlabError
from kvlab.model.building import abstract_model
from kvlab.retention import Policy, Rewrite, eviction
from kvlab.retention.state import check_rewrite, empty_layer
from tests.attention import test_quantised_cache as stored
from tests.kernels_pallas.support import assert_close
from tests.manual import int2, merging  # noqa: F401
from tests.retention import oracle
from tests.retention.test_policies import BUDGET, LIMITS, assert_follows, model_of
from tests.support import forward, random_model, random_tokens, small_config

THRESHOLD = 0.4


class MergingRun(oracle.Run):
    def rewrite(self, layer, group, evicted):
        kept, keys = layer.kept[group], layer.k[:, layer.heads_of(group)]
        unit = keys / (np.linalg.norm(keys, axis=2, keepdims=True) + 1e-30)
        mixture, count = layer.mixture[group], np.exp(layer.bias[group])
        for token in evicted:
            cosines = np.sum(unit[kept] * unit[token], axis=2).mean(axis=1)
            if cosines.max() >= THRESHOLD:
                pair = [kept[cosines.argmax()], token]
                mixture[pair[0]] = np.average(mixture[pair], axis=0, weights=count[pair])
                count[pair[0]] += count[token]
        layer.bias[group] = np.log(count)


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "groups", "chunk"), [("gqa", 2, 6), ("mla", 1, None)])
def test_the_manuals_policy_merges_as_its_numpy_version_does(merging, attention, groups, chunk):
    model, lengths = model_of(attention), [5, 20, 41]
    runs = [MergingRun(model, oracle.h2o, BUDGET, *LIMITS["h2o"], groups) for _ in lengths]
    assert_follows(model, merging(budget=BUDGET, threshold=THRESHOLD), runs, lengths, chunk)
    assert all(run.layers[0].bias.max() > 1 for run in runs)


@pytest.mark.slow
def test_a_bias_reaches_rebuilt_keys_and_the_logits_that_a_policy_sees():
    class Biased(kvlab.SnapKV):
        def rewrite(self, slots, evicted):
            return Rewrite(bias=slots.bias + jnp.sin(slots.positions + slots.now))

    class BiasedRun(oracle.Run):
        def rewrite(self, layer, group, evicted):
            kept = np.array(layer.kept[group])
            layer.bias[group, kept] += np.sin(kept + len(self.fed))

    model, lengths = model_of("lrkv"), [1, 16, 27]
    runs = [BiasedRun(model, oracle.snapkv, BUDGET, *LIMITS["snapkv"], 1) for _ in lengths]
    assert_follows(model, Biased(budget=BUDGET), runs, lengths)


@pytest.mark.slow
def test_merging_duplicates_reproduces_full_attention(merging):
    class Duplicates(merging):
        def score(self, slots):  # a token goes first if it comes again
            same = slots.tokens[..., None] == slots.tokens[:, :, None]
            later = slots.positions[..., None] < slots.positions[:, :, None]
            return -jnp.any(same & later & slots.filled[:, :, None], axis=3).astype(float)

    # In a first layer without positions, equal tokens cache equal entries.
    config = small_config(attention="lrkv", num_layers=1, positions="none", qk_norm=True)
    model, tokens = random_model(config), random_tokens(2, 32, vocab_size=5)
    full, policy = forward(model, tokens), Duplicates(budget=6, window=0, threshold=0.999)
    _, cache = kvlab.prefill(model, tokens[:, :20], model.init_cache(2, 20, policy=policy))
    for index in range(20, 32):
        logits, cache = kvlab.decode_step(model, tokens[:, index], cache)
        assert_close(logits, full[:, index], 1e-5)
    assert cache.capacities == (6,)


@dataclass(frozen=True, kw_only=True)
class Given(Policy):
    """Evicts the oldest token, and rewrites with the function that it is given."""

    function: object
    needs = frozenset({"keys", "values"})

    def score(self, slots):
        return slots.positions

    def rewrite(self, slots, evicted):
        return self.function(slots)


def doubled(slots, x):
    return jnp.where(slots.positions[:, :, None, :, None] % 3 == 0, 2 * x, x)


def double_whole(slots):
    keys, values = doubled(slots, slots.keys), doubled(slots, slots.values)
    return Rewrite(keys=keys, values=values, bias=jnp.sin(slots.positions))


def double_entries(slots):
    entries = {name: doubled(slots, x) for name, x in slots.entries.items()}
    return Rewrite(entries=entries, bias=jnp.sin(slots.positions))


def evict_first_row(layer, cache, policy):
    cache = replace(cache, stats=cache.stats | positions_of(cache))
    rows = eviction.RowState(np.full(2, 50), np.full(2, 50), None)
    budget = np.full(cache.head_lengths.shape, 50)
    return eviction.evict(layer, cache, {}, policy, rows, budget, np.array([True, False]), True)


def positions_of(cache):
    if "position" not in cache.stats:
        return {}
    return {"position": jnp.broadcast_to(cache.positions, cache.stats["position"].shape)}


@pytest.mark.slow
@pytest.mark.usefixtures("int2")
@pytest.mark.parametrize(
    ("kind", "cache_dtype", "allocation", "function"),
    [
        ("gqa", "int4", "head", double_whole),
        ("gqa", "int2", "head", double_whole),
        ("mla-normed", "int8", "uniform", double_entries),
        ("lrkv-rebuilt", "int4", "uniform", double_entries),
    ],
)
def test_a_quantised_cache_changes_only_where_it_is_rewritten(
    kind, cache_dtype, allocation, function
):
    layer, x = stored.layer_of(kind), stored.inputs(51)
    policy = Given(budget=50, allocation=allocation, function=function)
    before = stored.run(layer, empty_layer(layer, 2, 64, policy, cache_dtype)[0], x, [50])[1]
    after = jax.jit(evict_first_row, static_argnums=2)(layer, before, policy).cache
    held = jax.jit(lambda y: (jax.tree.map(y.by_head, y.parts), y.read()[0], y.bias))
    (old_bytes, old, _), (new_bytes, new, bias) = jax.device_get((held(before), held(after)))
    slots = np.arange(1, 50)  # the first token is evicted
    changed, same = slots[slots % 3 == 0], slots[slots % 3 != 0]
    for a, b in zip(*map(jax.tree.leaves, (old_bytes, new_bytes)), strict=True):
        assert a[0][..., same].tobytes() == b[0][..., same].tobytes()
        assert a[1].tobytes() == b[1].tobytes()
    most = {"int8": 0.02, "int4": 0.3, "int2": 0.7}[cache_dtype]  # a slot left alone would give 1
    for name in old:
        errors = np.linalg.norm(new[name][0, changed] - 2 * old[name][0, changed], axis=-1)
        assert np.all(errors < most * np.linalg.norm(old[name][0, changed], axis=-1)), name
    np.testing.assert_allclose(bias[0, -1, slots], np.sin(slots), atol=1e-6)
    assert not bias[1].any()
    found = stored.feed(layer, after, x[:, 50:], np.full(2, 50), np.ones((2, 1), np.int32))
    stored.assert_attends_to_what_it_holds(layer, found)
    assert not found[1].bias[0, :, 0].any()  # the new token, in a slot that had a bias


@pytest.mark.parametrize(
    ("kind", "function", "message"),
    [
        ("mla", double_whole, r"For MLA, change `slots.entries`"),
        ("tied", double_whole, "only for a variant that caches them whole"),
        ("gqa", lambda slots: slots.bias, "must return a kvlab.retention.Rewrite"),
        ("gqa", lambda slots: Rewrite(bias=slots.bias[0]), r"bias must be .* \(2, 2, 8\)"),
        ("gqa", lambda slots: Rewrite(keys=slots.keys[:, :, 0]), r"key must be .* \(2, 2, 1, 8"),
        ("gqa", lambda slots: Rewrite(entries={"keys": slots.keys}), "Did you mean 'key'"),
    ],
)
def test_a_rewrite_that_cannot_be_stored_is_refused(kind, function, message):
    model = abstract_model(small_config(**stored.KINDS[kind]))
    with pytest.raises(KvlabError, match=message):
        check_rewrite(model, Given(budget=8, function=function), None, 2)


def test_moved_sinks_are_refused():
    class Moved(kvlab.StreamingLLM):
        def rewrite(self, slots, evicted):
            return Rewrite()

    with pytest.raises(KvlabError, match="Leave out --by-slot"):
        Moved(budget=8, by_slot=True)


@pytest.mark.slow
def test_nan_in_a_rewritten_slot_is_an_error():
    policy = Given(budget=8, function=lambda slots: Rewrite(bias=slots.bias / 0))
    with pytest.raises(KvlabError, match=r"Given.* NaN"):
        kvlab.generate(model_of("mla"), "ten tokens", policy=policy, max_new_tokens=1)
