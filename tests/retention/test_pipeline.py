"""From problems to a predictor to an evaluation."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import kvlab
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.inference import answering
from kvlab.inference.engine import Engine
from kvlab.inference.sampling import Sampling
from kvlab.problems.reading import read_problems
from kvlab.retention.policies.dynts import answer_start, automaton
from kvlab.train.tasks.dynts import labels as importance
from tests.cli.support import run, run_json
from tests.kernels_pallas.support import assert_close
from tests.problems.runs import TRAIN, WORDS, replace_decoding, workplace, write_lines  # noqa: F401
from tests.retention import oracle
from tests.support import files_in, random_model, random_tokens, small_config, write_word_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pipeline")]
PAPER = Path(__file__).parents[2] / "experiments" / "dynts-paper.yaml"


def test_labels_are_the_answers_attention_to_each_thought():
    model, tokens = random_model(small_config(attention="gqa")), random_tokens(30)
    run = oracle.Run(model, None, 99, 0, 0, None, groups=2)
    run.follow(tokens[:22], 22)
    before = sum(layer.mass.sum(axis=0) for layer in run.layers)
    for token in tokens[22:]:
        run.feed(token)
    mass = (sum(layer.mass.sum(axis=0) for layer in run.layers) - before)[:22]
    for with_prompt, first in ((False, 5), (True, 0)):
        labels = importance.label(
            model, importance.LabelledTrace(tokens, slice(5, 22), with_prompt)
        )
        assert_close(labels["importance"], np.log1p(mass[first:] / mass[5:].mean()), 1e-5)


def test_a_marker_is_found_across_and_inside_tokens(tmp_path):
    write_word_tokenizer(tmp_path, ["x", "#", "a##", "###", "b####c"])
    table = automaton("####", load_tokenizer(tmp_path), 5)
    found = [answer_start(table, x) for x in ([0, 2, 1, 1], [3, 0, 1], [0, 4, 0], [1, 3])]
    assert found == [3, None, 1, 1]


@pytest.mark.usefixtures("workplace")
def test_the_papers_config_runs_on_a_tiny_model_with_a_trained_predictor(capsys, monkeypatch):
    command = (*TRAIN, "--responses", "given.jsonl", "--instruction", "", "--epochs", 200)
    trained = run_json(capsys, *command, "--learning-rate", 0.01)
    assert (trained["traces"], trained["usable_traces"], trained["without_gold"]) == (23, 22, 1)
    losses = [
        row["loss"]
        for row in map(json.loads, next(Path().glob("*/training-*/metrics.jsonl")).open())
    ]
    assert losses[-1] < losses[0] / 2
    with monkeypatch.context() as patch:
        patch.setattr(importance, "label", None)
        assert run_json(capsys, *command, "--learning-rate", 0.01) == trained

    small = ("eval", "reasoning", "--model", "model", "--predictor", "predictor", "--limit", 3)
    small += ("--data", "problems.jsonl", "--instruction", "")
    small += ("--budget", 12, "--max-new-tokens", 30)
    result = run_json(capsys, *small, "--policy", "dynts")
    assert result["scores"][0]["peak_cache_tokens"] == 12
    assert (result["problems"], result["scores"][0]["without_gold"]) == (2, 1)
    page = Path(result["report"]).read_text()
    assert '<span class="question" style="--share: 1.0">&lt;b&gt;</span>' in page
    assert page.count("<svg") == 2
    replace_decoding(monkeypatch, lambda _: [0])
    scores = run_json(capsys, *small, "--config", PAPER)["scores"]
    assert [x["policy"] for x in scores] == ["full", "streaming", "h2o", "snapkv", "rkv", "dynts"]


@pytest.mark.usefixtures("workplace")
def test_an_evaluation_resumes_with_the_same_answers_at_any_batch_size(monkeypatch):
    def answers(out, **options):
        kvlab.reasoning(
            "model", "problems.jsonl", limit=5, temperature=1, max_new_tokens=8, out=out, **options
        )
        rows = map(json.loads, next(Path(out).glob("*/full.jsonl")).open())
        return {row["problem"]: row["tokens"] for row in rows}

    whole = answers("out", batch_size=4)
    log = next(Path("out").glob("*/full.jsonl"))
    log.write_text(log.read_text()[:-20])
    batches, generate = [], answering._generate
    monkeypatch.setattr(
        answering, "_generate", lambda e, x: batches.append(len(x)) or generate(e, x)
    )
    assert (answers("out", batch_size=4), batches) == (whole, [1])
    before = files_in(Path("out"))
    with pytest.raises(kvlab.KvlabError, match="seed is 0 there and 1 here"):
        answers("out", seed=1)
    assert files_in(Path("out")) == before


@pytest.mark.usefixtures("workplace")
def test_given_responses_are_graded_and_rows_without_gold_are_counted(capsys):
    command = ("eval", "reasoning", "--data", "problems.jsonl", "--responses", "given.jsonl")
    result = run_json(capsys, *command)
    assert (result["accuracy"], result["problems"]) == (pytest.approx(22 / 23), 23)
    assert "1 rows have no gold answer" in run(capsys, *command).out
    write_lines("given.jsonl", [{"response": "1"}])
    assert "1 responses for 24 problems" in run(capsys, *command, status=2).err


@pytest.mark.usefixtures("workplace")
def test_no_usable_trace_gets_a_remedy(capsys):
    flags = ("--responses", "given.jsonl", "--answer-marker", "####")
    assert "22 are right" in run(capsys, *TRAIN, *flags, status=2).err


def test_an_end_of_thinking_that_is_a_special_token_is_graded_as_one(tmp_path, monkeypatch):
    write_word_tokenizer(tmp_path, WORDS, chat_template="{{ messages[0].content }} <think>")
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition["added_tokens"] = [{"id": 1, "content": "</think>", "special": True, **flags}]
    definition["model"]["vocab"]["<think>"] = len(WORDS)
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    model = random_model(small_config())
    model.tokenizer, tokens = load_tokenizer(tmp_path), [WORDS.index("7"), 1, WORDS.index("4"), 0]
    assert model.tokenizer.decode(tokens[:-1]) == "7 4"
    replace_decoding(monkeypatch, lambda _: tokens)
    write_lines(tmp_path / "problems.jsonl", [{"problem": "2", "answer": 4}])
    assert kvlab.reasoning(model, tmp_path / "problems.jsonl", out=tmp_path / "out").accuracy == 1


@pytest.mark.usefixtures("workplace")
def test_saved_answers_keep_their_date_and_belong_to_their_tokenizer(monkeypatch):
    replace_decoding(monkeypatch, lambda _: [0])
    write_word_tokenizer(Path("model"), WORDS, chat_template="{{ strftime_now('%y') }}")
    options = {"max_new_tokens": 8, "out": "out"}
    kvlab.reasoning("model", "problems.jsonl", limit=2, **options)
    Path("out/date.txt").write_text("2011-01-01")
    kvlab.reasoning("model", "problems.jsonl", limit=3, **options)
    last = json.loads(next(Path("out").glob("*/full.jsonl")).read_text().splitlines()[-1])
    assert last["prompt_tokens"] == [WORDS.index("11")]
    write_word_tokenizer(Path("model"), WORDS, chat_template="1")
    with pytest.raises(kvlab.KvlabError, match="tokenizer is"):
        kvlab.reasoning("model", "problems.jsonl", limit=3, **options)


@pytest.mark.usefixtures("workplace")
def test_stored_answers_are_graded_again_on_resuming(monkeypatch):
    replace_decoding(monkeypatch, lambda _: [0])
    write_lines("small.jsonl", [{"problem": "2", "answer": x} for x in (0.00001, "1 1/2", 5e-7)])
    options = {"max_new_tokens": 8, "instruction": "", "out": "out"}
    kvlab.reasoning("model", "small.jsonl", **options)
    (log,) = Path("out").glob("small.jsonl-01e8c791/full.jsonl")  # as format 1 names it
    stale = [("0.00001", False), ("1.5", False), ("0.0000001", True)]
    rows = zip(map(json.loads, log.read_text().splitlines()), stale, strict=True)
    write_lines(log, [row | {"response": rf"\boxed{{{x}}}", "correct": y} for row, (x, y) in rows])
    replace_decoding(monkeypatch, None)
    assert kvlab.reasoning("model", "small.jsonl", **options).accuracy == pytest.approx(2 / 3)
    assert [json.loads(x)["correct"] for x in log.read_text().splitlines()] == [True, True, False]


@pytest.mark.usefixtures("workplace")
def test_several_files_share_one_file_of_responses():
    lines = Path("problems.jsonl").read_text().splitlines(keepends=True)
    Path("a.jsonl").write_text("".join(lines[:10]))
    Path("b.jsonl").write_text("".join(lines[10:]))
    data, options = ["a.jsonl", "b.jsonl"], {"responses": "given.jsonl", "instruction": ""}
    scores = kvlab.reasoning(None, data, limit=5, **options).scores
    assert [(x.data, x.accuracy) for x in scores] == [("a.jsonl", 3 / 4), ("b.jsonl", 1)]
    apart = kvlab.train_dynts("model", data, "apart", epochs=1, **options)
    joined = kvlab.train_dynts("model", "problems.jsonl", "joined", epochs=1, **options)
    assert apart == dataclasses.replace(joined, out=apart.out)
    with pytest.raises(kvlab.KvlabError, match="hold the same problems"):
        kvlab.train_dynts("model", ["a.jsonl", "./a.jsonl"], "twice", **options)
    with pytest.raises(kvlab.KvlabError, match=r"24 responses for 10 \+ 24 problems"):
        kvlab.reasoning(None, ["a.jsonl", "problems.jsonl"], **options)


@pytest.mark.usefixtures("workplace")
def test_a_larger_limit_samples_only_the_new_problems_of_each_file(monkeypatch):
    for name, numbers in {"a.jsonl": (1, 2), "b.jsonl": (3, 4)}.items():
        write_lines(name, [{"problem": str(n), "answer": n} for n in numbers])
    asked = replace_decoding(monkeypatch, lambda x: [5, 6, 7, WORDS.index("</think>"), x[0], 0])
    for limit in (1, 2):
        options = {"limit": limit, "instruction": "", "epochs": 1}
        result = kvlab.train_dynts("model", ["a.jsonl", "b.jsonl"], "out", **options)
    assert ([WORDS[x[0]] for _, x in asked], result.usable_traces) == (["1", "3", "2", "4"], 4)


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "1 2 3"),
        ("{{ messages[0].content }} 9", "1 2 9 3"),
        ("{{ messages[0].content }} 9 <think>", "1 2 3 9 <think>"),
    ],
)
def test_an_answer_prefix_opens_the_models_turn(template, expected):
    words = [*WORDS[:-1], "<think>"]
    write_word_tokenizer(Path("model"), words, chat_template=template and f"{template} ")
    write_lines("a.jsonl", [{"context": "1", "question": "2", "answer_prefix": "3", "answer": [4]}])
    problems = read_problems("a.jsonl", "test", None, 0, None)
    answerer = answering.Answerer(Engine.of("model"), Sampling(), 1, 1, raw=False, progress=False)
    (tokens,) = answerer.prompts(problems)
    assert " ".join(words[x] for x in tokens) == expected


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("flag", ["data", "responses"])
def test_a_url_as_input_is_refused(flag):
    paths = {"data": "problems.jsonl", "responses": "given.jsonl", flag: "s3://bucket/a.jsonl"}
    with pytest.raises(kvlab.KvlabError, match=f"--{flag} must be on a local disk"):
        kvlab.reasoning(None, **paths)
