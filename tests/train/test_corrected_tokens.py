"""Resuming a run that began before a correction of the tokenisation."""

import json
import shutil

import pytest

import kvlab
from kvlab.checkpoints.run_folder import RunFolder, stored_identity
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.train.loop import Outcome, Trainer
from kvlab.train.tasks.pretrained import Pretrained
from tests.checkpoints.test_stored_formats import FORMAT_1
from tests.cli.support import run
from tests.support import files_in


def test_a_released_run_on_other_tokens_resumes_only_with_the_flag(tmp_path, capsys, monkeypatch):
    def find_checkpoint(trainer):  # test_stored_formats.py compiles the steps from there
        resumed.extend(trainer.folder.checkpoints.steps())
        return Outcome(trainer.task.shapes, 0.0, [])

    resumed = []
    monkeypatch.setattr(Trainer, "_run", find_checkpoint)
    out = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(record | {"data_hash": "faulty"}))
    before = files_in(out)
    train = ("train", FORMAT_1 / "config.yaml", "--data", FORMAT_1 / "text.txt", "--out", out)
    assert "--accept-new-tokens" in run(capsys, *train, status=2).err
    assert "seed is 0" in run(capsys, *train, "--accept-new-tokens", "--seed", 1, status=2).err
    assert files_in(out) == before
    for flags in (["--accept-new-tokens"], []):
        run(capsys, *train, *flags)
    assert resumed == [3, 3]
    stored = stored_identity(out)
    assert (stored["run_id"], stored["data_hash"]) == (record["run_id"], record["data_hash"])
    assert stored["earlier_tokens"] == [{"data_hash": "faulty", "tokenization_version": 0}]


@pytest.mark.parametrize("released", [False, True])
def test_the_flag_lets_no_run_of_this_version_change_its_data(tmp_path, released):
    if released:  # its tokens are unchanged, so it needs no flag
        (tmp_path / "run.json").write_text('{"format_version": 1, "run_id": "1", "data_hash": "a"}')
    with RunFolder(tmp_path, {"data_hash": "a"}, {}, accept_new_tokens=False).claim():
        assert stored_identity(tmp_path)["tokenization_version"] == TOKENIZATION_VERSION
    with pytest.raises(kvlab.KvlabError, match="data_hash is 'a' there and 'b' here"):
        RunFolder(tmp_path, {"data_hash": "b"}, {}, accept_new_tokens=True)


def test_resuming_leaves_the_record_as_it_was(tmp_path):
    records = []
    for _ in range(2):
        with RunFolder(tmp_path, {"data_hash": "a", "seed": 0}, {}, False).claim():
            records.append((tmp_path / "run.json").read_bytes())
    assert records[0] == records[1]


def test_fine_tuning_adds_no_limit_on_positions_but_to_a_released_run_that_has_one():
    start = Pretrained(FORMAT_1 / "run", None, "auto")
    assert start.config({"context": 64}, {}).max_positions is None
    assert start.config({"context": 64}, {"max_positions": 16}).max_positions == 16


def test_fine_tuning_needs_data(tmp_path, capsys):
    refusal = run(capsys, "train", "--model", FORMAT_1 / "run", "--out", tmp_path / "a", status=2)
    assert "--data" in refusal.err
    assert not (tmp_path / "a").exists()
