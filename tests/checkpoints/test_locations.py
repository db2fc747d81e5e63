"""URLs that cannot work, folders that cannot be written, and a full disk."""

import contextlib
import resource
from pathlib import Path

import pytest

import kvlab
from kvlab.io import files
from kvlab.retention.policies.predictor import load_predictor
from tests.support import assert_same_arrays, files_in, random_model, trainable_config

# The model does not exist, so each call must refuse its output before it loads one.
WRITERS = {
    "fit": lambda out: kvlab.fit(model="./missing", out=out),
    "compare": lambda out: kvlab.compare(data="./missing", out=out),
    "compress": lambda out: kvlab.compress("./missing", cache_ratio=0.5, out=out),
    "train_routes": lambda out: kvlab.train_routes("./missing", "./missing", out),
    "record_routes": lambda out: kvlab.record_routes("./missing", "Hello", f"{out}/trace"),
    "pca": lambda out: kvlab.pca("./missing", data=__file__, out=out),
    "export": lambda out: kvlab.export("./missing", out),
}
READERS = {
    "load": kvlab.load,
    "predictor": load_predictor,
    "trace": lambda path: kvlab.replay_routes(path, 2),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [*WRITERS, *READERS])
@pytest.mark.parametrize("url", ["s3://bucket/run", Path("s3://bucket/run"), "file:///run"])
def test_a_url_that_cannot_work_is_refused_before_any_work(name, url):
    with pytest.raises(kvlab.KvlabError, match="URL"):
        (WRITERS | READERS)[name](url)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["record_routes", "pca", "export"])
def test_an_output_that_cannot_be_written_is_refused_before_any_work(name):
    Path("file").write_text("")
    with pytest.raises(kvlab.KvlabError, match="Cannot write file/out"):
        WRITERS[name]("file/out")


@contextlib.contextmanager
def disk_that_fills_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's writes
@pytest.mark.parametrize("size", [0, 1000, 20_000])
@pytest.mark.parametrize("write", [kvlab.save, kvlab.export])
def test_after_a_full_disk_the_same_call_succeeds(write, size):
    model = random_model(trainable_config(mlp="swiglu"))
    with pytest.raises(kvlab.KvlabError, match="Cannot"), disk_that_fills_at(size):
        write(model, "model")
    write(model, "model")
    assert_same_arrays(kvlab.load("./model"), model)
    assert not [path for path in Path("model").rglob("*") if "tmp" in path.name]


def test_leftovers_do_not_excuse_other_files():
    Path("model/checkpoints/0.orbax-checkpoint-tmp").mkdir(parents=True)
    Path("model/checkpoints/notes.txt").write_text("mine")
    with pytest.raises(kvlab.KvlabError, match="not empty"):
        kvlab.save(random_model(trainable_config()), "model")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else():
    files.write_text(path := Path("record.json"), "old")
    with pytest.raises(kvlab.KvlabError, match="free space"), disk_that_fills_at(10):
        files.write_text(path, "new" * 10)
    assert files_in(Path()) == {path: b"old"}


def test_a_log_keeps_the_rows_around_nuls_and_names_other_damage():
    files.append_log(path := Path("log.jsonl"), {"row": 1}, {"row": 2})
    path.write_bytes(path.read_bytes() + b'{"ro\0\0\0')
    files.append_log(path, {"row": 3})
    assert files.read_log(path) == [{"row": 1}, {"row": 2}, {"row": 3}]
    path.write_bytes(b"?\n" + path.read_bytes())
    with pytest.raises(kvlab.KvlabError, match="line 1, is damaged"):
        files.read_log(path)
