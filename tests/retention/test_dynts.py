"""DynTS without a protected prompt, and its training on a file's own solutions."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import kvlab
from kvlab.problems.reading import read_problems
from kvlab.retention.policies.predictor import Predictor, load_predictor
from kvlab.train.tasks.dynts.traces import marker_in
from tests.cli.support import run, run_json
from tests.kernels_pallas.support import assert_close
from tests.problems.runs import TRAIN, workplace, write_lines  # noqa: F401
from tests.retention import oracle
from tests.retention.test_policies import BUDGET, MARKER, TOKENS, follow, model_of, predictor_of

pytestmark = pytest.mark.slow


def test_a_prompt_that_is_not_kept_is_rated_by_the_predictor():
    model, lengths = model_of("gqa"), [3, 16, 27]
    policy = kvlab.DynTS(budget=BUDGET, predictor=predictor_of(model), keep_prompt=False)
    with pytest.raises(kvlab.KvlabError, match="train-dynts --no-keep-prompt"):
        model.init_cache(1, 1, policy=policy)
    predictor = Predictor(40, model.fingerprint(), MARKER, nnx.Rngs(0), rates_prompt=True)
    logits, _ = follow(model, replace(policy, predictor=predictor), lengths)

    def keep(kept, safe, scores):
        answers = sum(scores[t] == np.inf for t in kept if t not in safe)
        return min(len(safe) + max(int(0.4 * (len(kept) - len(safe))), answers), BUDGET - 1)

    for row, length in enumerate(lengths):

        def rate(x, fed, length=length):
            for layer in predictor_of(model).layers:
                x = np.logaddexp(0, x @ np.float64(layer.kernel[...]))
            return np.inf if MARKER.encode() in bytes(map(int, fed[length:])) else x[0]

        expected = oracle.Run(model, oracle.dynts, BUDGET, 0, BUDGET // 3, keep, 2, rate)
        assert_close(logits[row], expected.follow(TOKENS[row], length), 2e-5, f"row {row}")


def test_a_decay_lets_an_old_token_make_way_and_names_other_answers():
    ratings, predictor = np.float32([3, 2.5, 1, np.inf]), predictor_of(model_of("gqa"))
    slots = SimpleNamespace(
        positions=np.array([1, 7, 9, 8]), now=10, prompt_length=0, rating=ratings
    )
    plain, decaying = (kvlab.DynTS(budget=BUDGET, predictor=predictor, decay=x) for x in (0, 0.25))
    assert plain.score(slots).tolist() == ratings.tolist()
    assert decaying.score(slots).tolist() == [0.75, 1.75, 0.75, np.inf]
    assert plain.identity() != decaying.identity()
    assert "decay=0.25" in repr(decaying)
    with pytest.raises(kvlab.KvlabError, match="decay must be at least 0"):
        replace(plain, decay=-0.1)


def test_an_earlier_turns_answer_ranks_below_only_the_current_answer():
    ratings = np.float32([np.inf, 9, 2, np.inf])
    slots = SimpleNamespace(positions=np.arange(4), now=4, prompt_length=2, rating=ratings)
    scores = kvlab.DynTS(budget=BUDGET, predictor="unread", keep_prompt=False).score(slots)
    assert np.argsort(scores).tolist() == [2, 1, 0, 3]
    assert np.isinf(scores).tolist() == [False, False, False, True]


def test_solutions_are_read_as_gsm8k_and_math_hold_them(tmp_path):
    rows = [
        {"question": "a", "answer": "2 + 2 = 4\n#### 4"},
        {"problem": "b", "solution": r"So \boxed{5}. ", "answer": 5},
        {"problem": "c", "solution": None, "answer": "#### 6"},
    ]
    write_lines(tmp_path / "a.jsonl", rows)
    problems = read_problems(tmp_path / "a.jsonl", "train", None, 0, "")
    assert [x.solution for x in problems] == ["2 + 2 = 4\n#### 4", r"So \boxed{5}.", ""]
    assert marker_in(["a #### 1", r"b \boxed{2}", r"#### c \boxed{3}"], None) == r"\boxed"


@pytest.mark.usefixtures("workplace")
def test_training_on_a_files_solutions_with_and_without_the_prompt(capsys):
    solutions = ["", *(f"7 8 {n} </think> {n}" for n in range(1, 4))]
    rows = [{"problem": "<b> 9", "solution": x, "answer": 20} for x in solutions]
    write_lines("problems.jsonl", rows)
    command, seen = (*TRAIN, "--solutions", "--instruction", "", "--epochs", 1), set()
    for flag, labelled in {"--keep-prompt": 3, "--no-keep-prompt": 5}.items():
        assert run_json(capsys, *command, flag)["usable_traces"] == 3
        assert load_predictor("predictor").rates_prompt == (flag == "--no-keep-prompt")
        new = set(Path("predictor/labels").glob("*.safetensors")) - seen
        assert [len(load_file(x)["importance"]) for x in new] == [labelled] * 3
        seen |= new


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(
    ("solution", "flags", "message"),
    [
        ("", (), "no worked solution in its 2 rows"),
        ("1 2 3", (), "found 0 among 2. Name the text"),
        ("1 2 #### 3", ("--answer-marker", r"\boxed"), "to use ####, which 2 have"),
        ("1 2 #### 3", ("--responses", "given.jsonl"), "Leave one out"),
        ("1 2 #### 3", ("--data", "generated:scattered-sums"), "holds no solutions"),
    ],
)
def test_solutions_that_cannot_be_used_get_a_remedy(capsys, solution, flags, message):
    write_lines("problems.jsonl", [{"problem": x, "solution": solution, "answer": 3} for x in "12"])
    printed = run(capsys, *TRAIN, "--solutions", *flags, status=2).err
    assert message in " ".join(printed.split())
