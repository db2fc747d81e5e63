import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import kvlab
from kvlab.data import recall, ruler
from kvlab.data.corpus import load_corpus
from kvlab.eval import recall as evaluation
from kvlab.inference.scoring import score_continuations


def solve(task, seen):
    """The next token, from a plain reading of the task."""
    if task == "mqar":
        return seen[2 * seen[::2].index(seen[-1]) + 1]
    if task == "palindrome":
        return seen[2 * seen.index(0) - len(seen)]
    held = []
    for pop, name, item in zip(seen[::3], seen[1::3], seen[2::3], strict=False):
        if name == seen[-1]:
            held = held[:-1] if pop else [*held, item]
    return held[-1]


@pytest.fixture(scope="module")
def model():
    return kvlab.build(kvlab.preset("tiny", num_layers=1, width=32, mlp_width=32, head_dim=8))


@pytest.mark.parametrize("task", recall.TASKS)
def test_each_scored_target_follows_from_its_own_example(task):
    corpus = load_corpus(f"generated:{task}", kvlab.preset("tiny", context=200))
    assert (corpus.train[0].tokens != corpus.validation[0].tokens).any()
    for row in (corpus.train[i] for i in range(40)):
        assert set(row.segment_ids[row.scored]) == set(row.segment_ids) - {0}
        for index in np.flatnonzero(row.scored):
            seen = row.tokens[: index + 1][row.segment_ids[: index + 1] == row.segment_ids[index]]
            assert solve(task, seen.tolist()) == row.targets[index]


@pytest.mark.parametrize("task", ruler.TASKS)
def test_a_text_task_fills_its_length_and_holds_its_answer(model, task):
    rng = lambda: np.random.default_rng(3)  # noqa: E731
    tokens, question = evaluation._question_of_length(model, task, rng, 1500, raw=False)
    assert 1460 < len(tokens) + 16 * len(question.references) <= 1500
    _, text, asked = question.prompt.split("\n")
    if task.startswith("needle"):
        wanted = [code for key, code in re.findall(r"for (\w+) is (\d+)", text) if key in asked]
    elif task == "variable-tracking":
        wanted = re.findall(r"\d+", asked)
        for name, value in re.findall(r"Let (\w+) = (\w+)", text):
            wanted += [name] * (value in wanted)
        wanted = wanted[1:]
    else:
        wanted = sorted(set(text.split()), key=text.count)[-len(question.references) :]
    assert sorted(wanted) == sorted(question.references)
    assert question.score(" ".join(wanted).swapcase()) == 1
    assert question.score(" ".join(wanted[1:])) == pytest.approx(1 - 1 / len(wanted))


@pytest.mark.parametrize("policy", [None, kvlab.H2O(budget=64)], ids=["one-pass", "decoded"])
def test_forcing_agrees_with_the_logits(model, policy):
    rows = [np.random.default_rng(n).integers(257, size=n) for n in (9, 30)]
    rows[0][-1] = model(rows[0][None, :-1])[0, -1].argmax()
    empty = model.init_cache(1, 1, policy=policy)
    found, _ = score_continuations(
        model, [rows[0][:6], rows[1][:1]], [rows[0][6:], rows[1][1:]], empty, None
    )
    for row, start, verdicts in zip(rows, (6, 1), found, strict=True):
        scores = np.asarray(jax.nn.log_softmax(model(row[None])[0]))[start - 1 : -1]
        expected = scores[np.arange(len(scores)), row[start:]]
        np.testing.assert_allclose(verdicts.log_probability, expected, atol=1e-4)
        np.testing.assert_array_equal(verdicts.is_greedy, scores.argmax(axis=1) == row[start:])
    assert found[0].is_greedy[-1]


def test_a_trained_model_recalls_until_a_policy_evicts_the_answer():
    settings = {"num_layers": 1, "context": 9, "width": 64, "train.val_tokens": 256}
    settings |= {"train.val_every": 1000, "train.muon_learning_rate": 0.01}
    model = kvlab.fit("tiny", "generated:mqar", steps=200, batch_size=64, settings=settings).model
    assert kvlab.recall(model, "mqar", 8, batch_size=64).accuracy[8] > 0.4  # chance is 1 in 129
    policy = kvlab.StreamingLLM(budget=2, sinks=1)  # the first key and the query, but no value
    assert kvlab.recall(model, "mqar", 8, batch_size=64, policy=policy).accuracy[8] < 0.1


def test_each_generated_text_is_scored_against_its_own_question(model, monkeypatch):
    def right_in_two_rows(model, prompts, **options):
        result = kvlab.generate(model, prompts, **options)
        for row in (0, 2):
            code = re.search(r"is (\d+)", model.tokenizer.decode(prompts[row]))[1]
            result.outputs[row] = SimpleNamespace(text=result.outputs[row].text + code)
        return result

    monkeypatch.setattr(evaluation, "generate", right_in_two_rows)
    result = kvlab.recall(model, "needle", [200], samples=4, batch_size=2)
    assert result.accuracy == {200: 0.5}
    assert result.standard_error[200] == pytest.approx((1 / 12) ** 0.5)


@pytest.mark.parametrize(
    ("task", "length", "message"),
    [
        ("neddle", 64, "Did you mean 'needle'"),
        ("needle", 64, "needs about"),
        ("mqar", 600, "vocab_size of at least 300"),
        ("stack", 2, "at least 8"),
    ],
)
def test_what_cannot_be_posed_is_refused(model, task, length, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.recall(model, task, length)


def test_a_question_is_fitted_to_learned_positions():
    model = kvlab.build(kvlab.preset("tiny", num_layers=1, positions="learned", max_positions=256))
    tokens, _ = evaluation._question_of_length(
        model, "needle", np.random.default_rng, 256, raw=False
    )
    assert 200 < len(tokens) <= 240


def test_an_absurd_length_is_refused_before_the_model_is_read():
    with pytest.raises(kvlab.KvlabError, match=r"lengths.*limit"):
        kvlab.recall("no/such/model", "mqar", 10**9)
