"""KVzip against its definition, on plain forward passes, and KVzap against its scorer."""

import jax
import numpy as np
import pytest

import kvlab
from kvlab.inference import runner
from kvlab.inference.engine import Engine
from kvlab.retention.policies.scorer import features, save_scorer
from tests.retention import oracle
from tests.retention.test_learned import random_scorer
from tests.retention.test_policies import TOKENS, model_of
from tests.support import random_model, small_config

pytestmark = pytest.mark.slow

FIRST = [*b"\n\nRepeat the previous context exactly."]
LATER = [*b"\n\nRepeat the part of the previous context exactly, starting with"]


@jax.jit
def inputs_of(model, tokens):
    return model.hidden_states(tokens[None], taps=["inputs"]).taps["inputs"]


def kvzip_scores(model, prompt, piece, index):
    """Returns one layer's [group, token] scores. The model has no chat template."""
    layer, scores = model.blocks[index].attention, np.zeros((6, len(prompt)))
    for start in range(0, len(prompt), piece):
        end, request = min(start + piece, len(prompt)), [*LATER, *prompt[start - 8 : start]]
        tokens = np.array([*prompt, *(request if start else FIRST), *b"\n", *prompt[start:end]])
        inputs = inputs_of(model, np.pad(tokens, (0, 160 - len(tokens))))[index][0]
        q, k, _ = map(np.float64, oracle.project(layer, inputs, np.arange(160)))
        for head, query in np.ndindex(6, len(tokens) - len(prompt)):
            seen = [*range(start, end), *range(min(4, start))]
            seen += range(len(prompt), len(prompt) + query + 1)
            logits = layer.scale * k[seen, head * k.shape[1] // 6] @ q[len(prompt) + query, head]
            weights = oracle.softmax(logits)[: end - start]
            scores[head, start:end] = np.maximum(scores[head, start:end], weights)
    return scores.reshape(layer.independent_groups, -1, len(prompt)).max(axis=1)


def assert_holds_the_best(layer, row, scores, sizes, window):
    for group, size in enumerate(sizes):
        order = 4 + np.argsort(-scores[group, 4:-window])
        protected = [*range(4), *range(scores.shape[1] - window, scores.shape[1])]
        held = layer.token_positions[row, group, : size - 1]
        assert sorted(held.tolist()) == sorted([*protected, *order][: size - 1])


@pytest.mark.parametrize(
    ("attention", "allocation"), [(["gqa", "gqa"], "head"), (["gdn", "mla"], "uniform")]
)
def test_kvzip_keeps_the_tokens_that_repeating_attends_to_most(attention, allocation):
    model = random_model(small_config(attention=attention, vocab_size=257, context=256))
    policy = kvlab.KVzip(budget=16, piece=24, allocation=allocation)
    prompts = [TOKENS[0], TOKENS[1, :37]]
    cache = Engine.of(model, policy=policy).prefill(prompts).cache
    layer = cache.layers[1]
    assert allocation == "uniform" or len(set(layer.head_capacities)) > 1
    for row, prompt in enumerate(prompts):
        scores = kvzip_scores(model, prompt, 24, 1)
        assert_holds_the_best(layer, row, scores, layer.head_capacities, 5)
        held = layer.token_positions[row, 0, :9]
        ratings = layer.by_head(layer.stats["rating"])[row, 0, 0, :9]
        np.testing.assert_allclose(ratings, scores[0, held], rtol=2e-3, atol=1e-7)


def test_rows_that_wait_uncut_are_read_few_enough_to_bound_the_peak(monkeypatch):
    model = random_model(small_config(attention=["gqa", "gqa"], vocab_size=257, context=256))
    engine = Engine.of(model, policy=kvlab.KVzip(budget=16, piece=24))
    prompts = [TOKENS[0], TOKENS[1, :37], TOKENS[0, 3:], TOKENS[1]]
    together, alone = engine.prefill(prompts), engine.prefill(prompts[:1])
    monkeypatch.setattr(runner, "_NEGLIGIBLE_BYTES", 0)
    bounded = engine.prefill(prompts)
    assert bounded.peak_bytes < together.peak_bytes / 2
    assert bounded.peak_bytes < bounded.cache.device_bytes + 1.1 * alone.peak_bytes
    np.testing.assert_allclose(bounded.logits, together.logits, atol=1e-5)
    after = [kvlab.decode_step(model, np.arange(4), x.cache)[0] for x in (bounded, together)]
    np.testing.assert_allclose(*after, atol=1e-5)


def test_kvzip_refuses_a_prompt_that_leaves_no_room_to_repeat_it():
    model = random_model(small_config(vocab_size=257, context=128, max_positions=128))
    policy = kvlab.KVzip(budget=16, allocation="uniform")
    with pytest.raises(kvlab.KvlabError, match="that kvzip repeats, reaches token 173"):
        kvlab.generate(model, [TOKENS[0]], policy=policy)


def test_kvzap_keeps_the_highest_predicted_recall_whatever_its_age(tmp_path):
    model = model_of("gqa")
    save_scorer(scorer := random_scorer(model, [[1, 1]] * 2), tmp_path)
    policy = kvlab.KVzap(budget=16, predictor=tmp_path, allocation="uniform")
    cache = Engine.of(model, policy=policy).prefill([TOKENS[0]]).cache
    x = features(model.blocks[1].attention, inputs_of(model, TOKENS[0])[1], np.arange(50)[None])
    recall = np.asarray(scorer.of_layer(1).predict(x[0]))[..., 1].T
    assert_holds_the_best(cache.layers[1], 0, recall, [16, 16], 5)
