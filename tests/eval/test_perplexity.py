import json

import numpy as np
import pytest

import kvlab
from kvlab.eval.windows import _summed, budgets_by_length
from kvlab.model.building import abstract_model
from tests.data.tokenizer_cases import write_tokenizer
from tests.support import TEXT, forward, random_model, small_config

DOCUMENTS = [TEXT[:75], "x", TEXT[200:233]]  # windows of 32, 32, 11; 1; 32, 1


@pytest.fixture(scope="module")
def model():
    return random_model(small_config(vocab_size=257, num_layers=1, positions="learned"))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in DOCUMENTS))
    return tmp_path


def losses_of(model, window):
    tokens = np.array(list(window.ljust(32).encode()))
    logits = np.float64(forward(model, tokens[None])[0])
    losses = np.log(np.exp(logits).sum(axis=1))[:-1] - logits[np.arange(31), tokens[1:]]
    return losses[: len(window) - 1]


@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({}, [TEXT[:32], TEXT[32:64], TEXT[64:75], TEXT[200:232]]),
        ({"batch_size": 3}, [TEXT[:32], TEXT[32:64], TEXT[64:75], TEXT[200:232]]),
        ({"max_tokens": 80}, [TEXT[:32], TEXT[32:64], TEXT[64:75], TEXT[200:204]]),
    ],
)
def test_windows_by_hand(model, data, options, windows):
    losses = np.concatenate([losses_of(model, window) for window in windows])
    result = kvlab.perplexity(model, data, **options)
    assert result.tokens == len(losses)
    assert result.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    # The ratio estimator's standard error, from the covariance of the windows' sums and sizes.
    sums, sizes = [losses_of(model, x).sum() for x in windows], [len(x) - 1 for x in windows]
    gradient = np.array([1, -losses.mean()]) / np.mean(sizes)
    error = np.sqrt(gradient @ np.cov(sums, sizes) @ gradient / len(windows))
    assert result.loss_standard_error == pytest.approx(error, rel=1e-3)
    assert result.kl_standard_error is None


@pytest.mark.parametrize(("context", "message"), [(1, "at least 2"), (33, "learned 32 positions")])
def test_a_window_that_cannot_be_scored_is_refused(model, data, context, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.perplexity(model, data, context=context)


def test_a_windows_logits_are_never_held():
    model = abstract_model(small_config(vocab_size=150_000, num_layers=1))
    rows, hidden = np.zeros((1, 4096), int), np.zeros((1, 4096, 40), np.float32)
    compiled = _summed.lower(model, hidden, rows, rows, None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 150_000 * 4 / 6


def test_a_list_of_texts_is_scored(model, data):
    expected = kvlab.perplexity(model, data)
    for texts in (DOCUMENTS, tuple(DOCUMENTS), iter(DOCUMENTS)):
        assert kvlab.perplexity(model, texts) == expected
    assert kvlab.perplexity(model, ["text"]).loss == pytest.approx(losses_of(model, "text").mean())
    one_window = kvlab.perplexity(model, ["x" * 5000], max_tokens=32)
    assert (one_window.tokens, one_window.loss_standard_error) == (31, None)


def test_a_list_of_paths_is_read(model, data):
    assert kvlab.perplexity(model, [data, data]).tokens == 2 * kvlab.perplexity(model, data).tokens


def test_a_list_that_could_be_misread_is_refused(model, data):
    file = data / "a.jsonl"
    for given in ([str(file), "text"], [str(data)], ["no/such.txt"], [file, "text"], [], [[1]], 3):
        with pytest.raises(kvlab.KvlabError, match=r"pathlib\.Path"):
            kvlab.perplexity(model, given)


@pytest.mark.parametrize(
    "given", [["a/val.parquet"], ["val.NDJSON"], ["a/val.jsonl", "a/more"], ["a.txt", "b"], ["a/b"]]
)
def test_missing_paths_are_not_scored_as_texts(model, given):
    with pytest.raises(kvlab.KvlabError, match="seems to name files"):
        kvlab.perplexity(model, given)


def test_the_keys_of_a_mapping_are_not_scored(model):
    with pytest.raises(kvlab.KvlabError, match="keys would be scored"):
        kvlab.perplexity(model, {"text": DOCUMENTS})
    assert kvlab.perplexity(model, ["N/A", "some text"]).tokens == 2 + 8


def test_a_window_past_the_stated_context_is_refused_unless_it_is_to_extrapolate():
    model = random_model(small_config(vocab_size=257, num_layers=1, max_positions=32))
    with pytest.raises(kvlab.KvlabError, match=r"token 33, past .* of 32\. .* --extrapolate"):
        kvlab.perplexity(model, [TEXT[:33]], context=64)
    with pytest.raises(kvlab.KvlabError, match="--extrapolate"):
        kvlab.recall(model, "mqar", 64)
    with pytest.raises(kvlab.KvlabError, match="--extrapolate"):
        kvlab.frontier(model, out="unused", context=64)
    assert kvlab.perplexity(model, [TEXT[:32]], context=64).tokens == 31
    assert kvlab.perplexity(model, [TEXT[:33]], context=64, extrapolate=True).tokens == 32


def test_a_share_is_of_each_windows_own_length():
    model = random_model(small_config(vocab_size=257, num_layers=1))
    policy, budgets = kvlab.StreamingLLM(budget=0.25, sinks=0), {TEXT[:28]: 7, TEXT[50:63]: 3}

    def loss(text, end):  # in one layer with RoPE, a sliding window is a shorter text
        seen = text[max(end - budgets[text], 0) : end + 1]
        return losses_of(model, seen)[-1]

    expected = np.mean([loss(text, end) for text in budgets for end in range(1, len(text))])
    result = kvlab.perplexity(model, list(budgets), policy=policy, context=32)
    assert result.loss == pytest.approx(expected, rel=1e-5)
    assert (result.budget, result.budget_share) == (7, 0.25)


@pytest.mark.slow
def test_a_share_scores_as_its_number_of_tokens_under_an_allocation():
    model = random_model(small_config(vocab_size=257, num_layers=1, attention="gqa"))

    def score(texts, budget):
        policy = kvlab.SnapKV(budget=budget, allocation="head")
        return kvlab.perplexity(model, texts, policy=policy)

    both, long, short = (
        score([TEXT[:32], TEXT[:17]], 0.5),
        score([TEXT[:32]], 16),
        score([TEXT[:17]], 8),
    )
    assert both.loss == pytest.approx((31 * long.loss + 16 * short.loss) / 47, rel=1e-5)
    assert both.cache_bytes == long.cache_bytes


def test_a_short_last_window_keeps_the_protected_tokens_and_short_documents_are_refused():
    policy = kvlab.StreamingLLM(budget=0.25, sinks=4)
    assert budgets_by_length(policy, [64, 43, 6])[[64, 43, 6]].tolist() == [16, 10, 5]
    with pytest.raises(kvlab.KvlabError, match="cannot hold the 5 tokens"):
        budgets_by_length(policy, [64] + [8] * 40)


def test_a_text_that_starts_with_bos_scores_as_one_that_does_not(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "gpt2")
    model = kvlab.build(small_config(vocab_size=300, num_layers=1), tokenizer=tokenizer)
    found = kvlab.perplexity(model, ["<s>the ok"])
    assert (found, found.tokens) == (kvlab.perplexity(model, ["the ok"]), 2)
