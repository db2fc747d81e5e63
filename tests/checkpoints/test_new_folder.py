"""Publishing a folder: whole or not at all, and by one run only."""

import signal

import pytest

from kvlab.errors import KvlabError
from kvlab.io import staging


def publish(out, text="second"):
    with staging.new_folder(out) as partial:
        (partial / "result").write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_second_run_is_refused_during_and_after_the_first(tmp_path):
    with staging.new_folder(tmp_path) as partial:
        (partial / "result").write_text("first")
        with pytest.raises(KvlabError, match="Another run is writing"):
            publish(tmp_path)
    with pytest.raises(KvlabError, match="is not empty"):
        publish(tmp_path)
    assert contents(tmp_path) == {"result": "first"}


def test_the_next_run_deletes_what_a_killed_one_left(tmp_path):
    (tmp_path / ".partial-killed").mkdir()
    (tmp_path / ".partial-killed" / "train.tokens").touch()
    (tmp_path / ".lock").touch()
    publish(tmp_path)
    assert contents(tmp_path) == {"result": "second"}


def test_a_terminated_run_leaves_nothing(tmp_path):
    def terminated():
        with staging.new_folder(tmp_path) as partial:
            (partial / "result").touch()
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="143"):
            terminated()
    finally:
        restored = signal.signal(signal.SIGTERM, previous)
    assert restored == signal.SIG_DFL
    assert contents(tmp_path) == {}
