"""The summary slot against a NumPy version, which sums over all evicted tokens at every step."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import kvlab
from kvlab.attention.summary import SummaryWeights
from kvlab.inference.engine import Engine
from kvlab.inference.step import step
from kvlab.io.array_files import read_arrays, write_arrays
from kvlab.model.cache_spec import CacheSpec
from kvlab.retention.policies.scorer import load_scorer, save_scorer
from tests.kernels_pallas.support import interpreted, runnable
from tests.retention import oracle
from tests.retention.test_allocation import WEIGHTS, UnevenRun
from tests.retention.test_learned import learned, random_scorer
from tests.retention.test_policies import TOKENS, model_of
from tests.support import random_model, small_config

DOCUMENT, QUESTION, END = 20, 27, 40  # where they end, in tokens


def with_summary(model, shares):
    rng, layers = np.random.default_rng(1), len(shares)
    heads, (key_heads, key, value) = 6, model.blocks[0].attention.expanded_shape
    shapes = [(key_heads, key), (key_heads, value), (key_heads,), (key_heads,)]
    shapes += [(heads,), (heads,), (heads, key), (heads,)]
    weights = SummaryWeights(*(np.float32(rng.uniform(0.1, 1, (layers, *x))) for x in shapes))
    weights = replace(weights, decay=weights.decay / 20, probe=weights.probe - 0.5)
    return replace(random_scorer(model, shares), summary=weights)


class SummaryLayer(oracle.Layer):
    def attend(self, x, now, by_slot):
        outputs = super().attend(x, now, by_slot).reshape(self.heads, -1)
        w = jax.tree.map(lambda y: np.float64(y[self.place]), self.scorer.summary)
        unrotated = np.float64(oracle.project(self.attention, self.inputs, np.zeros(64, int))[0])
        for group, kept in enumerate(self.kept):
            if not (gone := [t for t in range(now) if t not in kept]):
                continue
            ratings = np.log(self.uses(group, gone))
            for head in self.heads_of(group):
                own, k, v = (
                    head * len(w.decay) // self.heads,
                    self.k[gone, head],
                    self.v[gone, head],
                )
                logs = k @ w.by_key[own] / np.linalg.norm(k, axis=1)
                logs += v @ w.by_value[own] / np.linalg.norm(v, axis=1)
                logs += w.by_rating[own] * ratings - w.decay[own] * (now - np.array(gone))
                key, value = (oracle.softmax(logs) @ y for y in (k, v))
                logit = (
                    w.gain[head] * self.q[now, head] @ key + w.probe[head] @ unrotated[now, head]
                )
                logit *= self.attention.scale
                logit += w.mass_gain[head] * np.logaddexp.reduce(logs) + w.bias[head]
                sinks = self.attention.learned_sinks
                sink = -np.inf if sinks is None else np.asarray(sinks)[head]
                weights = oracle.softmax(np.r_[self.logits(head, now, kept), logit, sink])
                outputs[head] = weights[:-1] @ np.vstack([self.v[kept, head], value])
        return outputs.ravel()

    def uses(self, group, tokens):
        """The scorer's ratings, which are its scores without the decay."""
        kept, self.kept = self.kept, {group: tokens}
        ageless = replace(self.scorer, decay=0 * self.scorer.decay)
        uses, self.kept = learned(ageless, self, group, 99, self.run), kept
        return uses


def expected_logits(model, scorer, budgets, groups):
    run = UnevenRun(model, functools.partial(learned, scorer), budgets, 4, 5, 1, groups)
    if scorer.summary:
        run.layers = [SummaryLayer(x.attention, groups) for x in run.layers]
        for place, layer in enumerate(run.layers):
            layer.place, layer.scorer, layer.run = place, scorer, run
    return run.follow(TOKENS[0, :END], QUESTION, chunk=DOCUMENT)


def logits_of(model, folder, cache_dtype=None, mesh=None, **settings):
    """Reads a document and then a question, which sees its summary, and then decodes."""
    policy = kvlab.Learned(budget=16, predictor=folder, **settings)
    engine = Engine.of(model, policy=policy, cache_dtype=cache_dtype, mesh=mesh)
    document = engine.prefill([TOKENS[0, :DOCUMENT]]).cache
    logits, cache, _ = engine.prefill([TOKENS[0, DOCUMENT:QUESTION]], prefix=document)
    history = [logits]
    for token in TOKENS[0, QUESTION:END]:
        logits, cache = step(engine.model, cache, token.reshape(1, 1))
        history.append(logits)
    return np.concatenate(history)


def assert_follows_numpy(model, folder, mesh=None):
    groups = model.blocks[0].attention.independent_groups
    shares, budgets = (WEIGHTS, [[10, 25], [13, 16]]) if groups > 1 else ([[1]], [[16]])
    save_scorer(scorer := with_summary(model, shares), folder)
    expected = expected_logits(model, scorer, budgets, groups)
    without = expected_logits(model, replace(scorer, summary=None), budgets, groups)
    assert np.abs(expected - without).max(axis=1).min() > 0.1
    # The summary's means are rounded to float16.
    np.testing.assert_allclose(logits_of(model, folder, mesh=mesh), expected, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_it_takes_the_share_that_its_formula_gives(attention, tmp_path):
    settings = {"attention": "mla", "num_layers": 1, "sink_logits": True, "vocab_size": 257}
    model = model_of("gqa") if attention == "gqa" else random_model(small_config(**settings))
    assert_follows_numpy(model, tmp_path)


@pytest.mark.parametrize("target", [pytest.param(x, marks=interpreted(x)) for x in ("tpu", "gpu")])
def test_the_kernels_give_it_the_same_share(target, tmp_path):
    with runnable(target):
        assert_follows_numpy(model_of("gqa"), tmp_path)


@pytest.mark.slow
def test_with_lean_slots_it_stays_near_and_can_be_saved(tmp_path):
    model = random_model(small_config(attention="gqa", num_layers=1, vocab_size=257))
    save_scorer(scorer := with_summary(model, [[1, 3]]), tmp_path)
    both = scorer, replace(scorer, summary=None)
    expected, without = (expected_logits(model, x, [[13, 19]], 2) for x in both)
    error = np.abs(logits_of(model, tmp_path, "lean4") - expected).mean()
    assert error < np.abs(without - expected).mean() / 4

    policy = kvlab.Learned(budget=16, predictor=tmp_path)
    cache = kvlab.read_document(model, TOKENS[0, :DOCUMENT], policy=policy, cache_dtype="lean4")
    kvlab.save(cache, tmp_path / "saved")
    loaded = kvlab.load_cache(tmp_path / "saved")
    assert jax.tree.structure(loaded) == jax.tree.structure(cache)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), loaded, cache)


def test_its_bytes_are_counted_and_it_can_be_turned_off(tmp_path):
    model = model_of("gqa")
    save_scorer(scorer := with_summary(model, WEIGHTS), tmp_path / "with")
    save_scorer(replace(scorer, summary=None), tmp_path / "without")
    on, off, plain = (
        kvlab.Learned(budget=16, predictor=tmp_path / folder, summary=summary)
        for folder, summary in [("with", True), ("with", False), ("without", True)]
    )
    assert on.identity() != off.identity() == plain.identity()
    sizes = [CacheSpec.of(model, x).bytes_for(99) for x in (on, off, plain)]
    # Two layers of two heads, each with a key and a value of 16 in float16, and a weight.
    assert sizes == [sizes[2] + 4 * (2 * 16 * 2 + 4), sizes[2], sizes[2]]

    arrays, _ = read_arrays(weights := tmp_path / "with/scorer.safetensors", "")
    write_arrays(weights, {name: x for name, x in arrays.items() if name != "summary.gain"})
    with pytest.raises(kvlab.KvlabError, match=r"'summary\.gain' is missing"):
        load_scorer(tmp_path / "with")
