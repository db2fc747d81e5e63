"""One tiny run, whose files are deleted, cut, changed and forbidden in turn."""

import contextlib
import errno
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import kvlab
from kvlab.checkpoints import checkpoint
from kvlab.checkpoints.checkpoint import DamagedCheckpoint
from kvlab.data.corpus import Corpus
from kvlab.model import weights
from kvlab.model.building import for_inference
from tests.checkpoints.test_stored_formats import FORMAT_1
from tests.support import (
    TEXT,
    assert_same_arrays,
    files_in,
    random_model,
    small_config,
    trainable_config,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("damage"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # Orbax's reads
]
CONFIG = trainable_config(train={"checkpoint_every": 2, "keep_checkpoints": 3})
NEWEST = Path("checkpoints", "4")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def change_64_bytes(path, where=0.5):
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    content[int(where * len(content)) :][:64] ^= 0x55
    path.write_bytes(content.tobytes())


def largest_data_file(folder):
    return max(folder.glob("weights/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    (folder / "text.txt").write_text(TEXT)
    return kvlab.fit(CONFIG, folder / "text.txt", out=folder / "run")


@pytest.fixture(scope="module")
def models(finished):
    return {step: kvlab.load(finished.out / "checkpoints" / str(step)) for step in (2, 4)}


def stopped_at_step_4(finished, out):
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(finished.out, out, ignore=shutil.ignore_patterns("6"))
    return out


@pytest.fixture
def out(finished, tmp_path):
    return stopped_at_step_4(finished, tmp_path / "run")


def resume(finished, out):
    return kvlab.fit(CONFIG, finished.out.parent / "text.txt", out=out)


def step_that_resumes(finished, out, monkeypatch):
    def stop(corpus, batch_size, seed, start, rows):
        raise InterruptedError(start)

    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "train_batches", stop)
        with pytest.raises(InterruptedError) as stopped:
            resume(finished, out)
    return stopped.value.args[0]


@pytest.mark.parametrize("damage", [Path.unlink, cut])
def test_with_any_one_file_damaged_load_is_right_or_refuses_and_resuming_falls_back(
    finished, models, out, damage, caplog, monkeypatch
):
    names = sorted(path.relative_to(out) for path in files_in(out / NEWEST))
    assert len(names) >= 18
    for name in names:
        damage(stopped_at_step_4(finished, out) / name)
        caplog.clear()
        refused = True
        with contextlib.suppress(DamagedCheckpoint):
            assert_same_arrays(kvlab.load(out), models[4])
            refused = False
        step = step_that_resumes(finished, out, monkeypatch)
        if name.name in ("_CHECKPOINT_METADATA", "_METADATA"):
            assert (step, refused) == (2, "optimizer" not in name.parts), name
        assert step == (2 if "Falling back to step 2" in caplog.text else 4), name


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("4/_CHECKPOINT_METADATA", 1),
        ("4/optimizer/manifest.ocdbt", 1),
        ("4/commit_success.txt", 0),
        ("2/_CHECKPOINT_METADATA", 0),
    ],
)
def test_a_run_ends_the_same_after_damage_and_keeps_the_damaged_step(finished, out, name, kept):
    (out / "checkpoints" / name).unlink()
    assert_same_arrays(resume(finished, out).model, finished.model)
    assert_same_arrays(kvlab.load(out), finished.model)
    assert len(list(out.glob("checkpoints/damaged-4-*"))) == kept


def test_a_changed_setting_in_the_description_is_damage(out):
    path = out / NEWEST / "_CHECKPOINT_METADATA"
    stored = json.loads(path.read_text())
    stored["custom_metadata"]["config"]["rope_base"] += 1
    path.write_text(json.dumps(stored))
    with pytest.raises(DamagedCheckpoint, match="has changed"):
        kvlab.load(out)


@pytest.mark.parametrize(("format_1", "dtype"), [(False, "bfloat16"), (True, "float32")])
def test_changed_weights_are_refused_in_any_dtype(out, tmp_path, dtype, format_1):
    """A data file also holds bytes that no read uses, so each change is refused or harmless."""
    source = FORMAT_1 / "run/checkpoints/3" if format_1 else out / NEWEST
    intact, refusals = kvlab.load(source, dtype), []
    for where in (0.05, 0.2, 0.35, 0.5, 0.7):
        copy = shutil.copytree(source, tmp_path / str(where))
        change_64_bytes(largest_data_file(copy), where)
        try:
            assert_same_arrays(kvlab.load(copy, dtype), intact)
        except DamagedCheckpoint as error:
            refusals.append(str(error))
    assert any("has changed" in message for message in refusals)


def test_changed_bf16_experts_are_refused_in_float32_on_the_host(tmp_path):
    moe = {"num_experts": 8, "top_k": 2, "width": 128}
    model = for_inference(random_model(small_config(num_layers=1, moe=moe, dtype="bfloat16")))
    kvlab.save(model, tmp_path)
    intact = kvlab.load(tmp_path, "float32", experts_on_host=True)
    assert intact.fingerprint() == model.fingerprint()
    change_64_bytes(largest_data_file(tmp_path / "checkpoints" / "0"))
    with pytest.raises(kvlab.KvlabError, match="damaged"):
        kvlab.load(tmp_path, "float32", experts_on_host=True)


def test_weights_that_are_cast_come_a_few_at_a_time_and_round_as_numpy_does(
    models, out, monkeypatch
):
    load, sizes = orbax.load, []

    def spy(path, targets, **options):
        sizes.append(sum(4 * x.size for x in targets.values()))
        return load(path, targets, **options)

    monkeypatch.setattr(orbax, "load", spy)
    monkeypatch.setattr(checkpoint, "_CAST_BYTES_PER_DEVICE", 10_000)
    rounded = weights.named_arrays(kvlab.load(out, "bfloat16"))
    assert sizes[0] == 4 * 257 * 32  # the embedding, alone
    assert max(sizes[1:]) <= 10_000
    for name, x in weights.named_arrays(models[4]).items():
        expected = np.asarray(x).astype(jnp.bfloat16 if x.ndim > 1 else np.float32)
        np.testing.assert_array_equal(rounded[name], expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_ordered_checksums_see_what_a_plain_sum_misses(dtype, monkeypatch):
    monkeypatch.setattr(weights, "_HOST_CHUNK", 7)
    x = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(dtype)
    arrays = {"same": x, "swapped": x[::-1], "negated": -x, "scalar": x[0, 0, :1].reshape(())}
    on_host = weights.ordered_checksums(arrays)
    assert len(set(on_host.values())) == 4
    assert on_host == weights.ordered_checksums({n: jnp.asarray(y) for n, y in arrays.items()})


def assert_stops_without_a_change(finished, out, caplog, monkeypatch, before):
    for attempt in (lambda: kvlab.load(out), lambda: resume(finished, out)):
        with pytest.raises(kvlab.KvlabError, match="permissions") as refused:
            attempt()
        assert "damaged" not in str(refused.value)
    monkeypatch.undo()
    assert "Falling back" not in caplog.text
    assert files_in(out) == before


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied"),
        OSError(errno.EIO, "Input/output error"),
        TimeoutError(),
        ValueError("UNAVAILABLE: All 32 retry attempts failed"),
        ValueError("PERMISSION_DENIED: Error reading local file"),
    ],
)
def test_a_network_or_permission_error_is_not_damage(finished, out, error, caplog, monkeypatch):
    def fail(*arguments, **options):
        raise Exception("Encountered error while reading array") from error

    before = files_in(out)
    monkeypatch.setattr(orbax, "load", fail)
    assert_stops_without_a_change(finished, out, caplog, monkeypatch, before)


@pytest.mark.parametrize("name", ["checkpoints", "weights"])
def test_a_forbidden_folder_is_not_taken_for_a_missing_one(
    finished, out, name, caplog, monkeypatch
):
    """To Orbax, a file in a forbidden folder does not exist. The tests may run as root."""
    (out / NEWEST / "weights" / "_METADATA").unlink()
    before, original = files_in(out), Path.iterdir

    def forbid(path):
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path)

    monkeypatch.setattr(Path, "iterdir", forbid)
    assert_stops_without_a_change(finished, out, caplog, monkeypatch, before)


def test_a_failure_that_does_not_repeat_is_not_damage(models, out, monkeypatch):
    def fail_once(*arguments, **options):
        monkeypatch.undo()
        raise FileNotFoundError

    monkeypatch.setattr(orbax, "load", fail_once)
    assert_same_arrays(kvlab.load(out), models[4])


@pytest.mark.parametrize("name", ["best", "4", "step [4]/weights", "other/checkpoints/9"])
def test_a_checkpoint_copied_out_of_its_run_loads(models, out, tmp_path, name, monkeypatch):
    monkeypatch.chdir(shutil.copytree(out / NEWEST, tmp_path / name))
    for path in (tmp_path / name, ".", f"../{Path(name).name}/"):
        assert_same_arrays(kvlab.load(path), models[4])


def test_a_damaged_last_step_is_refused_and_the_one_before_is_named(out, tmp_path):
    cut(largest_data_file(out / NEWEST))
    with pytest.raises(DamagedCheckpoint, match="to use the weights of step 2") as refused:
        kvlab.export(out, tmp_path / "exported")
    assert f"give {out / 'checkpoints' / '2'} " in str(refused.value)
    assert not (tmp_path / "exported").exists()


def test_only_an_unfinished_run_warns_when_loaded(finished, out, tmp_path, caplog):
    kvlab.save(kvlab.load(out / NEWEST), tmp_path / "saved")
    kvlab.load(tmp_path / "saved")
    kvlab.load(finished.out)
    assert "unfinished" not in caplog.text
    kvlab.load(out)
    assert "is unfinished: these are the weights of step 4 of 6" in caplog.text


def test_training_from_an_unfinished_run_warns_once(finished, out, caplog):
    kvlab.fit(data=finished.out.parent / "text.txt", model=out)
    assert caplog.text.count("is unfinished") == 1
    kvlab.load(out)
    assert caplog.text.count("is unfinished") == 2


@pytest.mark.parametrize(
    "tail", [b"\0" * 4096, b'{"step": 7, "lo\0\0\0', b"\0\0\0\n", b'{"st\0\0ss": 1}\n', b"\xff\xfe"]
)
def test_what_a_power_cut_leaves_in_the_metrics_does_not_block_a_resume(finished, out, tail):
    path = out / "metrics.jsonl"
    path.write_bytes(path.read_bytes() + tail)
    resume(finished, out)
    losses = [json.loads(line)["loss"] for line in path.read_text().splitlines()]
    assert losses == [row["loss"] for row in finished.metrics]
