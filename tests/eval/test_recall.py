import json
import re
import zlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import kvlab
from kvlab.data import recall, ruler
from kvlab.data.corpus import load_corpus
from kvlab.data.ruler import Haystack
from kvlab.data.sources import Source
from kvlab.eval import recall_prompts
from kvlab.eval.recall_prompts import make_prompt
from kvlab.inference.engine import Engine
from kvlab.inference.generation import continue_prompts
from kvlab.inference.scoring import score_tokens
from tests.data.tokenizer_cases import write_tokenizer
from tests.support import small_config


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


@pytest.mark.parametrize("task", [x for x in ruler.TASKS if x != "quote"])
def test_a_text_task_fills_its_length_and_holds_its_answer(model, task):
    tokens, context_length, limit, question = make_prompt(model, task, 1500, 0)
    _, *lines, asked = question.prompt.split("\n")
    text = "\n".join(lines)
    assert 1500 - (92 if "uuid" in task else 40) < len(tokens) + limit <= 1500
    assert limit >= len(" and ".join(question.references))  # a token is a byte here
    assert model.tokenizer.decode(tokens[context_length:]) == f"\n{asked}\n{question.opening}"
    if task.startswith("needle"):
        needles = re.findall(r"The code for (\S+) is (\S+)\.", text)
        wanted = [code for key, code in needles if key in asked]
        assert (len(needles) == len(lines) > 10) if "only" in task else len(lines) == 1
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


def test_a_seed_gives_the_released_problems():
    names = ["needle", "needle-multikey", "needle-multivalue", "needle-multiquery"]
    names += ["variable-tracking", "common-words", "frequent-words"]
    questions = [tuple(ruler.TASKS[x](np.random.default_rng(3), 40)) for x in names]
    assert zlib.crc32(repr(questions).encode()) == 0x461852C5


def test_a_quotation_scores_the_words_before_its_first_error(model):
    tokens, _, limit, question = make_prompt(model, "quote", 2000, 0)
    (passage,) = question.references
    assert f"{question.opening} {passage}" in question.context
    assert len(passage) < limit <= 2000 - len(tokens)
    words = passage.split()
    assert question.score(f" {passage} And more.") == 1
    assert question.score(" ".join([*words[:21], "wrong", *words[22:]])) == 21 / len(words)
    assert question.score(" ".join(words[:7])) == 7 / len(words)
    assert question.score(" ".join(words[1:])) == question.score("") == 0


@pytest.mark.parametrize("sentence", ['He said "{}."', "Is it {}?", "\u7b2c{}\u3002"])
def test_needles_go_between_a_haystacks_sentences(model, sentence):
    sentences = [sentence.format(n) for n in range(500)]
    text = ("" if sentence.endswith("\u3002") else " \n").join(sentences)
    blocks = [text[start : start + 7] for start in range(0, len(text), 7)]
    haystack = Haystack.read(Source("text", [], lambda: [blocks]), 900)
    tokens, _, limit, question = make_prompt(model, "needle-multikey", 900, 0, haystack=haystack)
    assert 860 < len(tokens) + limit <= 900
    pieces = re.split(r" ?The code for \w+ is \d+\. ?", question.prompt.split("\n")[1])
    assert len(pieces) == 5
    assert " ".join(sentences).startswith(" ".join(filter(None, pieces)))
    assert all(x.endswith(sentence[-1]) for x in pieces[:3] if x)


def test_a_haystack_is_read_from_records_and_must_fill_the_length(model, tmp_path):
    path = tmp_path / "text.jsonl"
    path.write_text(f"{json.dumps({'body': 'One more line.'})}\n" * 20)
    options = {"haystack": path, "text_field": "body", "samples": 2, "batch_size": 2}
    assert kvlab.recall(model, "needle", 200, **options).haystack == str(path)
    with pytest.raises(kvlab.KvlabError, match=r"text\.jsonl fills only 4\d\d of 600 tokens"):
        kvlab.recall(model, "needle", 600, **options)


@pytest.mark.slow
def test_a_query_agnostic_batch_equals_a_document_for_each_question(model, monkeypatch):
    outputs = []

    def recorded(*args, **options):
        result = continue_prompts(*args, **options)
        outputs.extend(result.outputs)
        return result

    monkeypatch.setattr(recall_prompts, "continue_prompts", recorded)
    options = {"policy": kvlab.H2O(budget=0.25), "samples": 2, "query_agnostic": True}
    result = kvlab.recall(model, "needle", 200, **options)
    assert (result.query_agnostic, result.budget) == (True, 0.25)
    for index, found in enumerate(outputs):
        tokens, split, limit, _ = make_prompt(model, "needle", 200, index)
        (expected,) = kvlab.generate(
            model,
            [tokens[split:]],
            document=tokens[:split],
            policy=options["policy"],
            max_new_tokens=limit,
            temperature=0,
            logprobs=True,
        ).outputs
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)
        assert found.kept_share == expected.kept_share
    assert len(outputs) == 2


@pytest.mark.parametrize("policy", [None, kvlab.H2O(budget=64)], ids=["one-pass", "decoded"])
def test_forcing_agrees_with_the_logits(model, policy):
    rows = [np.random.default_rng(n).integers(257, size=n) for n in (9, 30)]
    rows[0][-1] = model(rows[0][None, :-1])[0, -1].argmax()
    engine = Engine.of(model, policy=policy)
    found, _ = score_tokens(engine, [rows[0][:6], rows[1][:1]], [rows[0][6:], rows[1][1:]])
    for row, start, verdicts in zip(rows, (6, 1), found, strict=True):
        scores = np.asarray(jax.nn.log_softmax(model(row[None])[0]))[start - 1 : -1]
        expected = scores[np.arange(len(scores)), row[start:]]
        np.testing.assert_allclose(verdicts.log_probability, expected, atol=1e-4)
        np.testing.assert_array_equal(verdicts.is_greedy, scores.argmax(axis=1) == row[start:])
    assert found[0].is_greedy[-1]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["palindrome", "needle"])
def test_a_cache_dtype_is_used_and_reported(task):
    model = kvlab.build(kvlab.preset("tiny", num_layers=1, attention="mha", mlp_width=32))
    result = kvlab.recall(model, task, 200, samples=1, cache_dtype="int8")
    assert result.cache_dtype == "int8"
    assert 0 < result.cache_bytes < 0.6 * model.init_cache(1, 200).nbytes


@pytest.mark.slow
def test_a_trained_model_recalls_until_a_policy_evicts_the_answer():
    settings = {"num_layers": 1, "context": 9, "width": 64, "train.val_tokens": 256}
    settings |= {"train.val_every": 1000, "train.muon_learning_rate": 0.01}
    model = kvlab.fit("tiny", "generated:mqar", steps=200, batch_size=64, settings=settings).model
    assert kvlab.recall(model, "mqar", 8, batch_size=64).accuracy[8] > 0.4  # chance is 1 in 129
    policy = kvlab.StreamingLLM(budget=2, sinks=1)  # the first key and the query, but no value
    assert kvlab.recall(model, "mqar", 8, batch_size=64, policy=policy).accuracy[8] < 0.1


def test_each_generated_text_is_scored_against_its_own_question(model, monkeypatch):
    def right_in_two_rows(engine, prompts, *args, **options):
        result = continue_prompts(engine, prompts, *args, **options)
        for row in (0, 2):
            code = re.search(r"is (\d+)", model.tokenizer.decode(prompts[row]))[1]
            result.outputs[row] = SimpleNamespace(text=result.outputs[row].text + code)
        return result

    monkeypatch.setattr(recall_prompts, "continue_prompts", right_in_two_rows)
    result = kvlab.recall(model, "needle", [200], samples=4, batch_size=2)
    assert result.accuracy == {200: 0.5}
    assert result.standard_error[200] == pytest.approx((1 / 12) ** 0.5)


@pytest.mark.parametrize(
    ("task", "length", "options", "message"),
    [
        ("neddle", 64, {}, "Did you mean 'needle'"),
        ("needle", 64, {}, "needs about"),
        ("mqar", 600, {}, "vocab_size of at least 300"),
        ("stack", 2, {}, "at least 8"),
        ("stack", [[16], 8], {}, "Each length"),
        ("mqar", 64, {"query_agnostic": True}, "no question apart"),
        ("needle", 200, {"cache_dtype": "int3"}, "int8"),
        ("needles-only", 200, {"haystack": __file__}, "no filler"),
        ("needle", 200, {"haystack": "absent.txt"}, "no files at absent.txt"),
    ],
)
def test_what_cannot_be_posed_is_refused(model, task, length, options, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.recall(model, task, length, **options)


def test_a_question_is_fitted_to_learned_positions():
    model = kvlab.build(kvlab.preset("tiny", num_layers=1, positions="learned", max_positions=256))
    assert 200 < len(make_prompt(model, "needle", 256, 0).tokens) <= 240


def test_an_absurd_length_is_refused_before_the_model_is_read():
    with pytest.raises(kvlab.KvlabError, match=r"lengths.*limit"):
        kvlab.recall("no/such/model", "mqar", 10**9)


@pytest.mark.parametrize(
    ("generation_prompt", "lead_in"),
    [("<think>\n", "</think>"), ("{# <|channel|> #}", "<|channel|>final<|message|>"), ("", "")],
)
def test_a_reasoning_model_answers_outside_its_thinking(tmp_path, generation_prompt, lead_in):
    template = "{{ messages[0].content }}[bot]" + generation_prompt
    tokenizer = write_tokenizer(tmp_path, "gpt2", "$", chat_template=template)
    model = kvlab.build(small_config(vocab_size=300, num_layers=1), tokenizer=tokenizer)
    prompt = make_prompt(model, "needle", 512, 0)
    ending = tokenizer.decode(prompt.tokens).rpartition("[bot]")[2]
    assert ending.removeprefix("<think>").lstrip() == lead_in + prompt.question.opening
