# ruff: noqa: F811  (fixtures are imported)
import csv
import errno
import json
import math
from dataclasses import dataclass, replace

import pytest

import kvlab
from kvlab.checkpoints.store import Checkpoints
from kvlab.data.tokenizers import ByteTokenizer
from kvlab.eval.frontier import pipeline, texts
from kvlab.eval.frontier.folder import FrontierFolder
from kvlab.eval.frontier.methods import Method, parse_method, parse_methods
from kvlab.eval.frontier.solving import Solver, peak_bytes, with_largest_budget
from kvlab.io import files
from kvlab.model.memory import require_memory
from kvlab.retention import Policy, make_policy, register
from tests.cli.support import run, run_json
from tests.data.tokenizer_cases import write_tokenizer
from tests.manual import int2, merging  # noqa: F401
from tests.support import TEXT, random_model, trainable_config

SIZES = {"context": 64, "max_tokens": 192, "progress": False}


@register("keep-even")
@dataclass(frozen=True, kw_only=True)
class KeepEven(Policy):
    def score(self, slots):
        return slots.positions - 1000.0 * (slots.positions % 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frontier")
    (folder / "=<b>_1.txt").write_text(TEXT)
    (folder / "overlap.md").write_text("A preface. " + TEXT[:999])
    kvlab.save(random_model(trainable_config(context=64, num_heads=4)), folder / "model")
    return folder


def assert_repeats(capsys, point):
    again = run_json(capsys, "eval", "perplexity", *point["flags"])
    assert again["cache_bytes"] == point["cache_bytes"]
    assert again["kl"] == pytest.approx(point["kl"], rel=1e-3)
    assert again["perplexity"] == pytest.approx(point["perplexity"], rel=1e-4)


@pytest.mark.slow
def test_a_plugins_points_fill_their_ratio_repeat_and_resume(
    folder, tmp_path, capsys, monkeypatch, merging, int2
):
    data = folder / "=<b>_1.txt"
    command = ("frontier", "--model", folder / "model", "--data", data, "--out", tmp_path)
    command += ("--max-tokens", 192, "--ratios", "1,4,500", "--methods", "int2,merging+int2")
    plugins = ["--plugin", merging.__module__, "--plugin", int2.__module__]
    found = run_json(capsys, *(command := (*command, *plugins)))
    # Four heads of 8 in two bytes, a position for each token, and two counters.
    assert found["full_cache_bytes"] == 63 * (2 * 4 * 8 * 2 + 4) + 8
    packed, evicted = found["points"]
    assert packed["cache_bytes"] == 63 * (2 * 4 * (8 // 4 + 2) + 4) + 8  # with a scale each
    assert " ".join(plugins) in " ".join(evicted["flags"])
    assert (packed["budget"], packed["target_ratio"], evicted["target_ratio"]) == (None, None, 4)
    slot = evicted["cache_bytes"] / evicted["budget"]
    assert 0 <= found["full_cache_bytes"] / 4 - evicted["cache_bytes"] < slot
    assert evicted["ratio"] == found["full_cache_bytes"] / evicted["cache_bytes"]
    assert 0 < evicted["kl_interval"][0] < evicted["kl"] < evicted["kl_interval"][1]
    assert [(x["target_ratio"], x["reason"][:14]) for x in found["skipped"]] == [
        (1, "The cache is t"),
        (500, "merging needs "),
    ]
    assert "merging+int2" in found["advice"][1]
    assert [(x["method"], x["target_ratio"]) for x in found["baseline"]] == [("streaming", 4)]
    assert_repeats(capsys, evicted)

    monkeypatch.setattr("kvlab.eval.frontier.measuring.score_windows", None)
    assert run_json(capsys, *command) == found
    assert "holds a different run" in run(capsys, *command, "--context", 32, status=2).err
    page = (tmp_path / "report.html").read_text()
    assert "=&lt;b&gt;_1.txt" in page
    assert "<b>" not in page
    with (tmp_path / "results.csv").open(newline="") as file:
        _, _, row, _ = csv.DictReader(file)
    assert (float(row["kl"]), row["data"]) == (evicted["kl"], f"'{data.name}")
    for path in (x for x in tmp_path.iterdir() if x.suffix in (".tex", ".csv", ".html", ".pdf")):
        assert str(folder).encode() not in path.read_bytes(), path.name
    assert (tmp_path / "frontier.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_conversions_scorers_and_tasks_compose_on_the_default_text(folder, tmp_path, capsys):
    (problems := tmp_path / "sums.jsonl").write_text('{"problem": "1+1", "answer": 2}\n' * 2)
    options = {
        "methods": "mla:steps=2+int8,gqa:cache_ratio=0.1,mla+learned",
        "ratios": [3],
        "speed": False,
        "samples": 2,
    }
    options |= {"recall": "mqar", "problems": problems, "max_new_tokens": 2}
    result = kvlab.frontier(kvlab.load(folder / "model"), out=tmp_path / "out", **options | SIZES)
    assert [x.method for x in result.points] == ["mla:steps=2+int8", "mla+learned"]
    assert "As GQA, this model's cache can be from 0.25" in result.skipped[0].reason
    for point in result.points:
        assert 3 <= point.ratio < 3.5
        assert list(point.kl_by_text) == ["code", "maths", "prose"]
        assert (point.accuracy, point.tokens_per_s) == (0, None)
        assert point.recall < 0.5
        assert (point.shared_bytes > 0) == (point.total_ratio < point.ratio) == bool(point.budget)
        assert_repeats(capsys, vars(point))


def test_a_mean_budget_may_exceed_the_window_to_fill_its_bytes(folder):
    @dataclass(frozen=True, kw_only=True)
    class Lopsided(KeepEven):
        def budget_shares(self, model):
            return [[1, 1, 1, 9]]

    model = kvlab.load(folder / "model")
    most = 0.9 * peak_bytes(model, None, None, 63)
    policy = with_largest_budget(model, Lopsided(budget=8, allocation="head"), None, 63, 1, most)
    assert policy.budget > 63
    assert 0.95 * most < peak_bytes(model, policy, None, 63) <= most


def test_several_texts_give_equal_parts_in_whole_windows(tmp_path):
    (tmp_path / "long.txt").write_text("é" + TEXT)
    lines = (json.dumps({"text": TEXT[n : n + 90]}) + "\n" for n in (100, 200, 300))
    (tmp_path / "short.jsonl").write_text("".join(lines))
    config = trainable_config().data
    sources = texts.find_sources([tmp_path / "long.txt", tmp_path / "short.jsonl"], config)
    text = texts.read_text(sources, ByteTokenizer(), 64, 250, tmp_path)
    assert text.kinds == ["long", "long", "short", "short"]
    assert list(text.excerpts.values()) == [
        ["é" + TEXT[:62], TEXT[62:126]],
        [TEXT[100:164], TEXT[200:264]],
    ]


@pytest.mark.parametrize("kinds", [1, 2])
def test_short_documents_are_joined_into_full_windows(tmp_path, kinds):
    paths = [tmp_path / f"{n}.jsonl" for n in range(kinds)]
    for path in paths:  # no window ends where a character does
        files.write_log(path, [{"text": "語" * 3}] * 9)
    sources = texts.find_sources(paths, trainable_config().data)
    text = texts.read_text(sources, ByteTokenizer(), 16, 32 * kinds, tmp_path)
    assert [bytes(x.tolist()) for x in text.windows] == ["語語語\n\n語語".encode()[:16]] * 2 * kinds


def test_a_policy_gets_the_same_budget_in_float32_as_in_bfloat16(folder):
    def solved(dtype):
        model = kvlab.load(folder / "model", dtype)
        solver = Solver(model, "model", [], 64, None, {}, None, 0, folder, False)
        return solver.solve(parse_method("keep-even"), 2000)

    wide, narrow = solved("float32"), solved("bfloat16")
    # A slot has four heads of 8 in two bytes, a position, and for each head a token and a position.
    assert wide.engine.spec.policy == narrow.engine.spec.policy
    assert wide.engine.spec.policy.budget == 2000 // (2 * 4 * 8 * 2 + 4 + 4 * 8)
    assert wide.flags == [*narrow.flags, "--cache-dtype", "bfloat16"]


@pytest.mark.parametrize("name", ["snapkv", "streaming:by_slot=true"])
def test_a_policys_own_state_costs_the_same_in_float32_as_in_bfloat16(folder, name):
    wide, policy = kvlab.load(folder / "model", "float32"), make_policy(name, budget=16)
    narrow = kvlab.load(folder / "model", "bfloat16")
    assert peak_bytes(wide, policy, "bfloat16", 63) == peak_bytes(narrow, policy, None, 63)


def test_all_policies_keep_the_prompt_if_one_does_by_default():
    def policies(*names):
        return [x.policy for x in parse_methods(names)]

    assert policies("dynts", "int8", "h2o+int8", "snapkv:pool=7", "tova:keep_prompt=false") == [
        "dynts",
        None,
        "h2o:keep_prompt=true",
        "snapkv:pool=7,keep_prompt=true",
        "tova:keep_prompt=false",
    ]
    assert policies("dynts:keep_prompt=false", "h2o") == ["dynts:keep_prompt=false", "h2o"]
    assert policies("dynts:keep_prompt=true", "h2o")[1] == "h2o:keep_prompt=true"


def full_disk(path):
    with files.writing(path):
        raise OSError(errno.ENOSPC, "No space left on device")


def full_disk_under_a_checkpoint(path):
    with Checkpoints(path)._writing():
        raise ValueError("RESOURCE_EXHAUSTED: No space left on device")  # as TensorStore says it


def too_little_memory(_):
    require_memory("Decoding", {"cache": 10**18}, None, "Use less.")


@pytest.mark.parametrize("fail", [full_disk, full_disk_under_a_checkpoint, too_little_memory])
def test_a_system_failure_is_not_listed_as_a_methods(folder, tmp_path, monkeypatch, fail):
    def measure(self, setup, label):
        exact = {"loss": [1], "kl": [0], "kl_p99": 0, "cache_bytes": 1}
        return fail(tmp_path) if "int8" in setup.flags else exact

    monkeypatch.setattr(pipeline.Bench, "on_text", measure)
    options = {"out": tmp_path, "methods": "int8", "max_tokens": 64}
    with pytest.raises(kvlab.KvlabError, match=r"No space left|needs at least"):
        kvlab.frontier(folder / "model", folder / "overlap.md", **options)


@pytest.mark.parametrize(("adds", "length"), [("$", 8), ("$", 6), ("<s> $", 8)])
def test_an_older_folder_opens_without_its_outdated_points(tmp_path, adds, length):
    tokenizer = write_tokenizer(tmp_path, "gpt2", adds)
    model = kvlab.build(trainable_config(vocab_size=300), tokenizer=tokenizer)
    tokens, out = tokenizer.encode("12345678"[:length]).tolist(), tmp_path / "out"
    old = files.digest(sorted((tokens[:4], tokens[4:8]), key=len), 16)
    files.write_versioned(out / "run.json", {"task": "frontier", "context": 4, "text": old}, 1)
    files.write_log(out / "points.jsonl", [{"key": "old"}])

    def opened(content):
        (tmp_path / "a.txt").write_text(content)
        sources = texts.find_sources(tmp_path / "a.txt", model.config.data)
        text = texts.read_text(sources, tokenizer, 4, 8, out)
        identity = {"task": "frontier", "context": 4, "text": texts.hash_of_windows(text.windows)}
        with (folder := FrontierFolder(out, model, text)).claim(identity):
            return folder.fitted

    with pytest.raises(kvlab.KvlabError, match="different run"):
        opened("87654321")
    for _ in range(2):
        assert opened("12345678"[:length]) == (out if adds == "$" else out / "refitted")
        kept = "points.jsonl" if (adds, length) == ("$", 8) else "outdated-points.jsonl"
        assert [x.name for x in out.glob("*.jsonl")] == [kept]


def test_a_budget_is_found_above_what_a_policys_settings_need(folder):
    model = kvlab.load(folder / "model")
    policy = kvlab.H2O(budget=36, window=33)
    most = peak_bytes(model, policy, None, 63)
    assert with_largest_budget(model, replace(policy, budget=63), None, 63, 1, most) == policy


def test_methods_are_read_in_any_order():
    name = "int4+snapkv:pool=7,interval=4+lrkv-values:cache_ratio=0.7"
    assert parse_method(name) == Method(
        name, "lrkv-values", 0.7, "snapkv:pool=7,interval=4", "int4"
    )
    assert (parse_method("mla").cache_ratio, parse_method("mla+h2o").cache_ratio) == (None, 0.5)


def test_each_ratio_tries_its_own_methods_and_those_without_a_scorer_come_first(folder):
    def plan(attention):
        model = random_model(trainable_config(attention=attention))
        return [(x.name, ratio) for x, ratio in pipeline._plan(None, [2, 2.5, 100], model)]

    assert [x[1] for x in plan("mha")] == [None, None, 100, 100]
    assert [x[:5] + x[-5:] for x, _ in plan("mha")[2:]] == ["retrilean3", "learnlean3"]
    assert [x[-5:] for x, _ in plan("mla")[2:]] == ["lean4"] * 2  # which caches no values
    assert parse_method("h2o:window=4+int8@2.5") == replace(
        parse_method("h2o:window=4+int8"), ratio=2.5
    )


@pytest.mark.slow
def test_retrieval_is_sized_by_its_small_cache_and_reports_its_host_copy(folder, tmp_path, capsys):
    options = {"methods": "retrieval:interval=4+int8@4", "speed": False, "out": tmp_path}
    result = kvlab.frontier(folder / "model", folder / "overlap.md", **options | SIZES)
    ((point,), (window,)) = result.points, result.baseline
    # Four heads of 8 with a scale each, and a position. On the host each head has a rating too.
    slot = 2 * 4 * (8 + 2) + 4
    assert point.budget == (result.full_cache_bytes // 4 - 16) // slot
    assert (point.cache_bytes, point.host_cache_bytes) == (
        16 + point.budget * slot,
        63 * (slot + 8),
    )
    assert point.total_ratio == result.full_cache_bytes / (point.cache_bytes + 63 * (slot + 8))
    assert point.kl_p99 > point.kl > 0
    assert (window.method, window.host_cache_bytes) == ("streaming", 0)
    assert "use streaming" in result.advice[0].partition("on the host")[0]
    assert_repeats(capsys, vars(point))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "h20+int8"}, "Did you mean 'h2o'"),
        ({"methods": "h2o+tova"}, "more than one policy"),
        ({"methods": "h2o:budget=9"}, "follows from --ratios"),
        ({"methods": "h2o:widow=9"}, "Did you mean 'window'"),
        ({"methods": "mla:0.5"}, "mla:cache_ratio=0.5"),
        ({"methods": "int8@4"}, "whose size is open"),
        ({"methods": "speculative"}, "full_cache=host"),
        ({"questions": -1}, "questions"),
        ({"methods": []}, "no method"),
        ({"methods": 3}, "no method"),
        ({"extra_flags": 3}, "list of words"),
        ({"context": 9000}, "fills no window of 9,000 tokens"),
        ({"ratios": [0.5]}, "how many times smaller"),
        ({"ratios": [math.nan]}, "how many times smaller"),
        ({"recall": "needel"}, "Did you mean 'needle'"),
        ({"recall": "needle"}, "a longer --context"),
        ({"problems": "/no/such.jsonl"}, "no/such"),
        ({"predictor": "/no/such"}, "Found no scorer.json"),
        ({"calibration_data": "*.txt"}, "in both --data and --calibration-data"),
        ({"calibration_data": "overlap.md"}, "Passages such as .* are in both"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(
    folder, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(folder)
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.frontier("model", "=<b>_1.txt", out=tmp_path / "out", **SIZES | options)
    assert not (tmp_path / "out").exists()
