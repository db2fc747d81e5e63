"""One process: Ctrl-C, a kill in the middle of a save, a full disk, and a rival."""

import resource
import signal

import pytest

import kvlab
from kvlab.checkpoints.store import Checkpoints
from tests.pods.support import finish, logged, saved_steps, start, wait_for
from tests.support import random_model

pytestmark = pytest.mark.pods


def test_a_run_that_meets_every_mishap_ends_bit_for_bit_the_same(job, tmp_path):
    out, unbroken = tmp_path / "run", tmp_path / "unbroken"
    command = (*job, "--out", out)
    finish(start(*job, "--out", unbroken))

    process = start(*command)
    wait_for(out / "checkpoints" / "20", process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(kvlab.KvlabError, match="Another run is writing"):
        kvlab.fit(job[3], job[5], out=out)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    errors = finish(process, status=128 + signal.SIGINT)[1]
    kept = saved_steps(out)
    assert f"Saving step {kept[-1]}," in errors

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (22_000, 22_000))

    assert "Cannot save" in finish(start(*command, preexec_fn=fill_the_disk), status=2)[1]
    assert saved_steps(out) == kept

    process = start(*command)
    wait_for(out / "checkpoints" / "100.orbax-checkpoint-tmp", process)
    process.kill()
    finish(process, status=-signal.SIGKILL)
    assert saved_steps(out)[-1] == 80

    finish(start(*command))
    assert logged(out) == logged(unbroken)
    first, second = (Checkpoints(run).at(120).description["checksums"] for run in (out, unbroken))
    assert first == second  # of the weights and of the optimiser
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["100", "120"]


def test_a_damaged_checkpoint_gives_a_message_and_no_traceback(tmp_path):
    kvlab.save(random_model(kvlab.preset("tiny")), tmp_path)
    for path in tmp_path.glob("checkpoints/0/weights/ocdbt.process_0/d/*"):
        path.write_bytes(path.read_bytes()[:100])
    command = ("-m", "kvlab", "generate", "--model", tmp_path, "--prompt", "Hello")
    errors = finish(start(*command), status=2)[1]
    assert "is damaged" in errors
    assert "Traceback" not in errors
