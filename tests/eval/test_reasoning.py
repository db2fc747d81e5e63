"""The terms on which `reasoning` and `train_dynts` run, with decoding itself replaced."""

import importlib
import json
from pathlib import Path

import pytest
from flax import nnx
from scipy.stats import multinomial

import kvlab
from kvlab.configs.cache_dtypes import FORMATS
from kvlab.eval.reasoning_results import paired_interval, wilson_interval
from kvlab.retention.policies.predictor import Predictor
from kvlab.train.tasks.dynts import labels
from tests.cli.support import run, run_json
from tests.problems.runs import WORDS, replace_decoding, workplace, write_lines  # noqa: F401

pytestmark = pytest.mark.usefixtures("workplace")
OPTIONS = {"limit": 3, "instruction": "", "out": "out"}


@pytest.fixture
def asked(monkeypatch):
    """The policy and prompt of each answer that was generated. Each stops at the context's end."""
    return replace_decoding(monkeypatch, lambda _: [WORDS.index("2")], "context")


def test_compared_policies_keep_the_prompt_and_reuse_no_answer_on_other_terms(asked, monkeypatch):
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    model, h2o = kvlab.load("model"), kvlab.H2O(budget=12)
    predictor = Predictor(model.config.width, model.fingerprint(), "</think>", nnx.Rngs(0))
    for policies in (h2o, [h2o, kvlab.DynTS(budget=12, predictor=predictor)], h2o):
        kvlab.reasoning(model, "problems.jsonl", policy=policies, **OPTIONS)
    terms = [(x.name, bool(x.protects_prompt)) for x, _ in asked[::2]]
    assert terms == [("h2o", False), ("h2o", True), ("dynts", True)]


@pytest.mark.usefixtures("asked")
def test_a_problem_past_the_context_needs_extrapolate(monkeypatch):
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    config = json.loads(Path("model/config.json").read_text())
    config |= {"max_position_embeddings": 8, "rope_scaling": None}
    Path("model/config.json").write_text(json.dumps(config))
    write_lines("long.jsonl", [{"problem": "1 " * 9, "answer": 2}])
    with pytest.raises(kvlab.KvlabError, match=r"context of 8.*--extrapolate"):
        kvlab.reasoning("model", "long.jsonl", **OPTIONS)
    assert not Path("out").exists()
    result = kvlab.reasoning("model", "long.jsonl", extrapolate=True, **OPTIONS)
    assert "1 of those stopped at the end of the model's context" in result.notes()[-1]
    with pytest.raises(kvlab.KvlabError, match=r"A trace reaches .*--extrapolate"):
        kvlab.train_dynts(
            "model", "problems.jsonl", "out2", responses="given.jsonl", instruction=""
        )


@pytest.mark.usefixtures("asked")
def test_no_absolute_path_reaches_the_report(tmp_path):
    data = [tmp_path / name / "a.jsonl" for name in ("easy", "hard")]
    for number, path in enumerate(data):
        path.parent.mkdir()
        write_lines(path, [{"problem": "1", "answer": number + 2}])
    result = kvlab.reasoning(tmp_path / "model", data, **OPTIONS)
    assert [(x.data, x.accuracy) for x in result.scores] == [
        ("easy/a.jsonl", 1),
        ("hard/a.jsonl", 0),
    ]
    written = [x for x in Path("out").iterdir() if x.is_file()]
    assert {".html", ".tex", ".pdf"} <= {x.suffix for x in written}
    assert [x for x in written if tmp_path.name.encode() in x.read_bytes()] == []


@pytest.mark.usefixtures("asked")
def test_a_predictor_of_other_traces_is_not_replaced(monkeypatch):
    def label_and_stop(model, traces, folder, progress):
        folder.mkdir(exist_ok=True)
        for (trace,) in traces:
            (folder / trace.file_name()).touch()
        raise StopIteration

    def train(**options):
        kvlab.train_dynts("model", "problems.jsonl", "out", instruction="", **options)

    monkeypatch.setattr(labels, "label_all", label_and_stop)
    for limit in (5, 9):
        with pytest.raises(StopIteration):
            train(responses="given.jsonl", limit=limit)
    write_lines("other.jsonl", [{"response": f"1 1 1 </think> {n}"} for n in range(24)])
    for other in ({"responses": "other.jsonl"}, {"responses": "given.jsonl", "limit": 5}, {}):
        with pytest.raises(kvlab.KvlabError, match="holds a run on other traces"):
            train(**other)


def test_the_flags_that_describe_a_file(capsys):
    Path("a.csv").write_text("otázka,volby,řešení\nKdo?,\"['já', 'ty', 'on']\",2\n", "cp1250")
    Path("b.csv").write_text("response\nŘekl bych \\boxed{ty}\n", "cp1250")
    command = ("eval", "reasoning", "--data", "a.csv", "--responses", "b.csv")
    assert "--encoding cp1252" in run(capsys, *command, status=2).err
    command += ("--encoding", "cp1250", "--prompt-template", "{otázka}")
    command += ("--answer-field", "řešení", "--options-field", "volby")
    assert [run_json(capsys, *command, "--index-base", x)["accuracy"] for x in (0, 1)] == [0, 1]


def test_the_interval_by_hand():
    assert wilson_interval([True] * 81 + [False] * 182, 263) == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )


@pytest.mark.parametrize(
    "wrong",
    [
        *({"data": x} for x in (None, [], [3])),
        *({name: 3} for name in ("model", "policy", "instruction", "prompt_template", "out")),
        *({name: 3} for name in ("answer_field", "encoding", "cache_dtype")),
        {"model": None, "responses": 3},
        {"samples": "2"},
        {"temperature": -1},
        {"top_p": object},
    ],
    ids=str,
)
@pytest.mark.usefixtures("asked")
def test_an_argument_of_a_wrong_type_is_refused(wrong):
    with pytest.raises(kvlab.KvlabError):
        kvlab.reasoning(**{"model": "model", "data": "problems.jsonl"} | OPTIONS | wrong)
    assert not Path("out").exists()  # which would refuse the corrected call


FORMAT = """
from kvlab.attention import Format, register_format

@register_format("short")
class Short(Format):
    def encode(self, x):
        return x.astype("{}")

    def decode(self, stored):
        return stored.astype("float32")
"""


def test_answers_under_a_users_format_are_reused_until_it_is_edited(asked, monkeypatch, tmp_path):
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    monkeypatch.syspath_prepend(tmp_path)
    counts = []
    for number, dtype in enumerate(["float16", "float16", "bfloat16"]):
        Path(f"short_{number}.py").write_text(FORMAT.format(dtype))
        importlib.invalidate_caches()
        importlib.import_module(f"short_{number}")
        kvlab.reasoning("model", "problems.jsonl", cache_dtype="short", **OPTIONS)
        del FORMATS["short"]
        counts.append(len(asked))
    assert counts == [2, 2, 4]


@pytest.mark.parametrize("chances", [(0.02, 0.02), (0.25, 0.05), (0.1, 0.15), (0.4, 0.0)])
def test_the_paired_interval_covers_the_true_difference_95_times_in_100(chances):
    """Sums the exact probability of every outcome of 40 problems that only one side solves."""
    covered = 0.0
    for wins, losses in ((x, y) for x in range(41) for y in range(41 - x)):
        ties = 40 - wins - losses
        low, high = paired_interval(
            [1] * wins + [0] * losses + [1] * ties, [0] * wins + [1] * (losses + ties)
        )
        if low <= chances[0] - chances[1] <= high:
            covered += multinomial.pmf([wins, losses, ties], 40, [*chances, 1 - sum(chances)])
    assert 0.94 < covered < (1 if max(chances) < 0.05 else 0.97)


def test_a_sweep_is_paired_with_its_first_policy_by_problem(monkeypatch, capsys):
    monkeypatch.setattr("kvlab.eval.reasoning.write_report", lambda *_: None)
    write_lines("a.jsonl", [{"problem": "1", "answer": 2}] * 3)
    replies = iter("22 23 33  33 23 32".replace(" ", ""))  # two samples of each problem
    replace_decoding(monkeypatch, lambda _: [WORDS.index(next(replies)), 0])
    command = ("eval", "reasoning", "--model", "model", "--data", "a.jsonl", "--instruction", "")
    command += ("--policy", "full,h2o", "--budget", 8, "--samples", 2)
    full, h2o = run_json(capsys, *command)["scores"]
    assert (full["difference"], h2o["difference"]) == (None, pytest.approx(-1 / 6))
    # The differences -1, 0 and 0.5, with the added 1 and -1, have mean -0.1 and variance 0.64.
    assert h2o["difference_interval"] == pytest.approx((-0.8012, 0.6012), abs=1e-4)
    assert "-80.1 to +60.1" in run(capsys, *command).out
