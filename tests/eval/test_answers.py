"""The facts that a frontier hides, the answers that it counts, and the advice that follows."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

import kvlab
from kvlab.data.tokenizers import ByteTokenizer
from kvlab.eval.facts import KINDS, documents_with_facts
from kvlab.eval.frontier import advice, answers, results
from kvlab.eval.frontier.report import frontier_figure
from kvlab.inference.engine import Engine
from tests.retention.test_policies import model_of
from tests.support import TEXT, random_tokens


def test_documents_hold_their_facts_and_leave_room_to_ask():
    tokenizer = ByteTokenizer()
    windows = [tokenizer.encode(TEXT[x : x + 1024]) for x in (0, 2000)]
    documents = documents_with_facts(tokenizer, windows, 20, 0)
    assert [len(x.questions) for x in documents] == [8, 8, 8]
    assert {x.fact.kind for x in documents[0].questions} == set(KINDS)
    for tokens, questions, _ in documents:
        text = tokenizer.decode(tokens.tolist())
        assert len(tokens) == len(documents[0].tokens) > 900
        for fact, prompt, answer in questions:
            assert text.count(fact.start) == 1
            assert tokenizer.decode([*prompt, *answer]) in text
            assert tokenizer.decode(answer.tolist()) == fact.answer
            assert len(tokens) + len(prompt) + len(answer) <= 1024
    assert documents_with_facts(tokenizer, [windows[0][:64]], 20, 0) == []
    assert documents_with_facts(tokenizer, windows, 0, 0) == []


@pytest.mark.slow
def test_a_policy_that_spares_prompts_holds_only_its_budget_of_a_document():
    model, documents = model_of("gqa"), random_tokens(2, 50)
    engine = Engine.of(model, policy=kvlab.StreamingLLM(budget=9, beyond_prompt=True))
    layer = answers._read(engine, documents).layers[0]
    layer = layer.first(int(layer.lengths.max()))
    assert sorted(layer.token_positions[1, 0].tolist()) == [0, 1, 2, 3, *range(44, 50)]
    held = layer.stats["token"][1, 0, 0]
    np.testing.assert_array_equal(held, documents[1, layer.token_positions[1, 0]])


@pytest.mark.transformers
def test_answers_are_lost_when_the_facts_are_dropped(tmp_path):
    model = kvlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", "float32")
    (path := tmp_path / "text.txt").write_text(TEXT)
    sizes = {"context": 256, "max_tokens": 256, "questions": 8, "speed": False, "progress": False}
    result = kvlab.frontier(
        model, path, out=tmp_path / "out", methods="bfloat16,streaming@16", **sizes
    )
    whole, window = result.points
    assert result.answers >= 6
    assert result.full.answers_kept == whole.answers_kept == 1
    assert window.answers_kept == 0
    assert result.advice[0].startswith("At 16×, no method keeps the answers.")

    tokenizer = model.tokenizer
    documents = documents_with_facts(tokenizer, [tokenizer.encode(TEXT)[:256]], 8, 0)[:1]
    tokens, questions, _ = documents[0]
    options = {"document": tokens, "max_new_tokens": [len(x.answer) for x in questions]}
    outputs = kvlab.generate(model, [x.prompt for x in questions], temperature=0, **options).outputs
    right = [x.tokens == y.answer.tolist() for x, y in zip(outputs, questions, strict=True)]
    assert any(right)
    assert list(answers.right_answers(Engine.of(model), documents, 16)) == right


def point(method, size, window_kl, kept=None, host=0):
    fields = results.quality([20.0, 22.0, 27.0], window_kl, [10] * 3, "aab")
    fields |= {"ratio": 100 / size, "cache_bytes": size, "target_ratio": None, "budget": None}
    fields |= {"host_cache_bytes": host, "total_ratio": 1, "kl_p99": 1}
    if kept is not None:
        fields |= {"answers_kept": kept / 100, "kept": [n < kept for n in range(100)]}
    return results.Point(method=method, flags=[], **fields)


def test_without_answers_the_advice_goes_by_kl_and_says_so():
    points = [
        point("large", 50, [1.0, 1.0, 1.0]),
        point("best", 25, [2.0, 12.0, 4.0]),
        point("steadily worse", 25, [2.5, 12.6, 4.5]),  # their own intervals overlap
        point("noisy", 20, [1.0, 16.0, 4.0]),
    ]
    assert [x.on_frontier for x in advice.with_frontier_marked(points)] == [True, True, False, True]
    assert advice.advice(points, [4, 8], [10] * 3) == [
        "For 4× or more, use best: KL 0.6. Within the noise of it: noisy.",
        "No method reached 8×.",
        advice.NO_ANSWERS,
    ]
    reach = 4.3027 * np.std([2.0, 2.2, 2.7], ddof=1) / math.sqrt(3)  # t from a printed table
    expected = (math.exp(2.3 - reach), math.exp(2.3 + reach))
    assert points[1].perplexity_interval == pytest.approx(expected, rel=1e-4)
    assert points[1].kl_by_text == pytest.approx({"a": 0.7, "b": 0.4})


def test_the_advice_weighs_answers_first_and_ranks_host_copies_apart():
    points = [
        point("fluent", 25, [1.0] * 3, kept=60),
        point("exact", 25, [2.0] * 3, kept=90),
        point("close", 25, [3.0] * 3, kept=88),
        point("tiny", 10, [4.0] * 3, kept=30),
        point("copy", 10, [0.1] * 3, kept=99, host=100),
    ]
    assert [x.on_frontier for x in advice.with_frontier_marked(points)] == [1, 1, 0, 1, 1]
    host = " With the full cache on the host, use copy: it keeps 99% of the answers, with KL 0.01."
    assert advice.advice(points, [4, 10], [10] * 3) == [
        "For 4× or more, use exact: it keeps 90% of the answers, with KL 0.2. Within the noise of "
        "it: close. fluent has a lower KL, 0.1." + host,
        "At 10×, no method keeps the answers with nothing on the host. The best is tiny: it keeps "
        "30% of the answers, with KL 0.4." + host,
    ]


def test_a_shares_interval_is_wilsons_and_widens_if_documents_differ():
    expected = binomtest(8000, 10_000).proportion_ci(method="wilson")
    assert results.share_interval([8] * 1000, [10] * 1000) == pytest.approx(expected, abs=2e-5)
    low, high = results.share_interval([10] * 800 + [0] * 200, [10] * 1000)
    assert (high - low) / (expected.high - expected.low) == pytest.approx(10**0.5, rel=0.01)
    assert results.share_interval([3, 0], [4, 0]) is None


def test_a_single_ratio_has_distinct_ticks_in_both_panels(tmp_path):
    full, only = point("full", 100, [0.0] * 3, 100), point("h2o", 6.24, [1.0] * 3, 50)
    result = results.Frontier(100, full, [only], [], [], 30, 10, tmp_path, [only], 9, 9, 9)
    figure = frontier_figure(result)
    figure.draw_without_rendering()
    assert [x.get_ylabel()[:2] for x in figure.axes] == ["An", "KL"]
    assert [x.get_text() for x in figure.legends[0].texts] == [
        "h2o",
        "Sliding window",
        "Full cache",
    ]
    for ax in (x for panel in figure.axes for x in (panel, *panel.child_axes)):
        labels = [x.get_text() for x in ax.get_xticklabels()]
        assert len(set(labels)) == len(labels) > 1
    frontier_figure(replace(result, points=[], baseline=[])).draw_without_rendering()
