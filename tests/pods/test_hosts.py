"""Several real processes, stopped in every way that a pod stops."""

import json
import shutil
import signal

import numpy as np
import pytest

import kvlab
from tests.pods.support import finish, free_port, logged, saved_steps, start, start_hosts
from tests.support import assert_same_arrays

pytestmark = [pytest.mark.pods, pytest.mark.xdist_group("hosts")]


# Runs a command, and sends itself a signal before a given step, once step 4 is saved.
INTERRUPTING = """
import os, sys, time
from kvlab.cli.app import main
from kvlab.train import loop

_, number, step, hosts, *arguments = sys.argv
def interrupting(loss, config, model, optimizer, batch, steps_taken, train=loop.train_step):
    if steps_taken + 1 == int(step) and arguments[-1] in hosts:
        while not os.path.exists(arguments[arguments.index("--out") + 1] + "/checkpoints/4"):
            time.sleep(0.05)
        os.kill(os.getpid(), int(number))
    return train(loss, config, model, optimizer, batch, steps_taken)
loop.train_step = interrupting
main(arguments)
"""


def short_run(job, out):
    """The job for 12 steps, on a mix of two corpora, with two scanned layers."""
    settings = ("--set", "num_layers=2", "--set", "train.scan=true")
    settings += ("--steps", 12, "--checkpoint-every", 4)
    return (*job[2:], "--data", __file__, "--data-weights", "2,1", *settings, "--out", out)


def on_two_hosts(job, out, number=0, step=0, hosts="01"):
    command = ("-c", INTERRUPTING, int(number), step, hosts, *short_run(job, out))
    return start_hosts(2, *command, devices=2)


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert json.loads(finish(*on_two_hosts(job, out))[0])["step"] == 12
    return out


def test_two_hosts_that_are_killed_stopped_and_damaged_end_as_if_unbroken(job, unbroken, tmp_path):
    out = tmp_path / "run"
    finish(*on_two_hosts(job, out, signal.SIGKILL, step=6), status=-signal.SIGKILL)
    assert saved_steps(out) == [4]

    hosts = on_two_hosts(job, out, signal.SIGTERM, step=6, hosts="1")
    assert "Saving step 7," in finish(*hosts, status=128 + signal.SIGTERM)[1]
    assert saved_steps(out) == [4, 7]

    fewer_devices = shutil.copytree(out, tmp_path / "copy")
    finish(start("-m", "kvlab", *short_run(job, fewer_devices), devices=2))
    np.testing.assert_allclose(logged(fewer_devices), logged(unbroken), rtol=1e-3)

    only_host_1_reads = (out / "checkpoints" / "7" / "weights" / "ocdbt.process_1" / "d").iterdir()
    max(only_host_1_reads, key=lambda path: path.stat().st_size).write_bytes(b"")
    assert "Falling back to step 4" in finish(*on_two_hosts(job, out))[1]
    assert_same_arrays(kvlab.load(out), kvlab.load(unbroken))
    assert logged(out) == logged(unbroken)


def test_two_hosts_generate_what_one_does_and_one_prints(unbroken):
    command = ("-m", "kvlab", "generate", "--model", unbroken, "--mesh", "fsdp=2,tensor=2")
    command += ("--max-new-tokens", 8, "--json")
    prompts = ("--prompt", "Line 1", "--prompt", "Line 22 s", "--stop", "make")
    first, second = start_hosts(2, *command, *prompts, devices=2)
    outputs = json.loads(finish(first)[0])["outputs"]
    assert finish(second)[0] == ""
    expected = kvlab.generate(
        unbroken, ["Line 1", "Line 22 s"], stop="make", max_new_tokens=8
    ).outputs
    assert [output["tokens"] for output in outputs] == [output.tokens for output in expected]


SPY = """
import sys
from kvlab.cli.app import main
from kvlab.data.corpus import PackedRows

read = PackedRows.__getitem__
def spy(rows, row):
    if len(rows) > 20:  # not the held-out ones
        print("row", row, file=sys.stderr)
    return read(rows, row)
PackedRows.__getitem__ = spy
main()
"""


def test_a_slurm_step_joins_without_flags_and_its_hosts_read_disjoint_rows(job, tmp_path):
    data = tmp_path / "records.jsonl"
    data.write_text(
        "".join(json.dumps({"text": f"Record {n:03} of many"}) + "\n" for n in range(101))
    )
    command = ("-c", SPY, *job[2:4], "--data", data, "--steps", 25, "--out", tmp_path / "run")
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    slurm |= {"JAX_COORDINATOR_PORT": (port := str(free_port()))}
    slurm |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    hosts = [start(*command, env=slurm | {"SLURM_PROCID": rank}) for rank in "01"]
    errors = [finish(host)[1].splitlines() for host in hosts]
    rows = [[line for line in lines if line.startswith("row ")] for lines in errors]
    assert [len(host) for host in rows] == [50, 50]
    assert len({row for host in rows for row in host}) == 100
    assert (tmp_path / "run" / "checkpoints" / "25" / "weights" / "ocdbt.process_1").is_dir()


JOINED = """
import os, signal, time, jax, kvlab
from kvlab.parallel import hosts

kvlab.join_hosts()
hits = []
jax.monitoring.register_event_listener(lambda x, **_: hits.append(x.endswith("/cache_hits")))
for _ in range(2):
    jax.clear_caches()
    print(int(hosts.largest(jax.process_index())), sum(hits), flush=True)
hosts.gather("")
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(20)
"""


def test_an_mpi_job_joins_caches_its_programs_on_every_host_and_heeds_sigterm(tmp_path):
    job = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_SIZE": "2"}
    job |= {"OMPI_COMM_WORLD_LOCAL_RANK": "0", "JAX_COORDINATOR_PORT": (port := str(free_port()))}
    job |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    job |= {"JAX_ENABLE_COMPILATION_CACHE": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    own = [
        {"OMPI_COMM_WORLD_RANK": x, "JAX_COMPILATION_CACHE_DIR": f"{tmp_path}/{x}"} for x in "10"
    ]
    output, _ = finish(*(start("-c", JOINED, env=job | x) for x in own), status=-signal.SIGTERM)
    assert output.splitlines()[-2:] == ["1 0", "1 1"]
