"""Several real processes, stopped in every way that a pod stops."""

import json
import shutil
import signal

import numpy as np
import pytest

import kvlab
from tests.pods.support import finish, free_port, logged, saved_steps, start, start_hosts, wait_for
from tests.support import assert_same_arrays

pytestmark = [pytest.mark.pods, pytest.mark.xdist_group("hosts")]


def mixed(job):
    """Adds a second corpus to the job, and scans two layers."""
    settings = ("--set", "num_layers=2", "--set", "train.scan=true")
    return (*job, "--data", __file__, "--data-weights", "2,1", *settings)


def on_two_hosts(job, out):
    return start_hosts(2, *mixed(job), "--out", out, devices=2)


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert json.loads(finish(*on_two_hosts(job, out))[0])["step"] == 120
    return out


def assert_same_run(out, unbroken):
    assert_same_arrays(kvlab.load(out), kvlab.load(unbroken))
    assert logged(out) == logged(unbroken)


def test_two_hosts_killed_and_resumed_end_as_if_never_stopped(job, unbroken, tmp_path):
    hosts = on_two_hosts(job, tmp_path)
    wait_for(tmp_path / "checkpoints" / "20", *hosts)
    for host in hosts:
        host.kill()
    finish(*hosts, status=-signal.SIGKILL)
    assert saved_steps(tmp_path)[-1] < 120
    finish(*on_two_hosts(job, tmp_path))
    assert_same_run(tmp_path, unbroken)


@pytest.mark.thorough
def test_sigterm_to_one_host_saves_on_all_and_two_devices_go_on_from_four(job, unbroken, tmp_path):
    hosts = on_two_hosts(job, tmp_path)
    wait_for(tmp_path / "checkpoints" / "20", *hosts)
    hosts[1].terminate()
    _, errors = finish(*hosts, status=128 + signal.SIGTERM)
    assert f"Saving step {saved_steps(tmp_path)[-1]}," in errors
    finish(start(*mixed(job), "--out", tmp_path, devices=2))
    np.testing.assert_allclose(logged(tmp_path), logged(unbroken), rtol=1e-3)


@pytest.mark.thorough
def test_damage_that_only_one_host_sees_sends_both_back(job, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    files = (out / "checkpoints" / "120" / "weights" / "ocdbt.process_1" / "d").iterdir()
    max(files, key=lambda path: path.stat().st_size).write_bytes(b"")
    assert "Falling back to step 100" in finish(*on_two_hosts(job, out))[1]
    assert_same_run(out, unbroken)


@pytest.mark.thorough
def test_two_hosts_generate_what_one_does_and_one_prints(unbroken):
    command = (
        "-m",
        "kvlab",
        "generate",
        "--model",
        unbroken,
        "--mesh",
        "fsdp=2,tensor=2",
        "--json",
    )
    prompts = ("--prompt", "Line 1", "--prompt", "Line 22 s", "--stop", "make")
    first, second = start_hosts(2, *command, *prompts, devices=2)
    outputs = json.loads(finish(first)[0])["outputs"]
    assert finish(second)[0] == ""
    expected = kvlab.generate(unbroken, ["Line 1", "Line 22 s"], stop="make").outputs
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


@pytest.mark.thorough
def test_four_hosts_read_disjoint_rows_of_a_prime_number_of_records(job, tmp_path):
    data = tmp_path / "records.jsonl"
    data.write_text(
        "".join(json.dumps({"text": f"Record {n:03} of many"}) + "\n" for n in range(101))
    )
    command = ("-c", SPY, *job[2:4], "--data", data, "--steps", 25, "--out", tmp_path / "run")
    errors = [finish(host)[1].splitlines() for host in start_hosts(4, *command)]
    rows = [[line for line in lines if line.startswith("row ")] for lines in errors]
    assert [len(host) for host in rows] == [25] * 4
    assert len({row for host in rows for row in host}) == 100


def test_a_slurm_step_is_joined_without_flags(job, tmp_path):
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    slurm |= {"JAX_COORDINATOR_PORT": (port := str(free_port()))}
    slurm |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    command = (*job, "--steps", 2, "--out", tmp_path)
    finish(*(start(*command, env=slurm | {"SLURM_PROCID": rank}) for rank in "01"))
    assert (tmp_path / "checkpoints" / "2" / "weights" / "ocdbt.process_1").is_dir()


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
