"""What needs no second process: meshes over slices, detecting a job, and signals."""

import os
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import kvlab
from kvlab.model import mesh as model_mesh
from kvlab.parallel import hosts, mesh
from kvlab.train import interrupts
from kvlab.train.loop import Trainer


@pytest.fixture
def two_slices(monkeypatch):
    """Stand-ins for two slices of 16 chips. JAX's own code arranges them."""
    monkeypatch.setattr(mesh, "Mesh", lambda grid, names, **_: SimpleNamespace(grid=grid, size=32))
    chip = {"platform": "tpu", "device_kind": "TPU v5 lite", "core_on_chip": 0, "process_index": 0}
    return [
        SimpleNamespace(id=n, slice_index=n % 2, coords=(n // 2 % 4, n // 8, 0), **chip)
        for n in range(32)
    ]


def test_only_the_data_axis_crosses_slices_by_default(two_slices, caplog):
    slices_in = np.vectorize(lambda device: device.slice_index)
    grid = model_mesh.mesh_for(kvlab.preset("tiny"), "auto", two_slices).grid
    assert slices_in(grid).reshape(grid.shape[:2]).tolist() == [[0] * 16, [1] * 16]
    assert not caplog.records
    grid = mesh.make_mesh({"fsdp": 8, "context": 4}, two_slices).grid
    assert slices_in(grid)[0, :, 0, :, 0].tolist() == [[0] * 4] * 4 + [[1] * 4] * 4
    assert "slow network between the 2 slices" in caplog.text


def test_jax_is_asked_about_any_tpu_job(monkeypatch):
    asked = []

    def no_job():
        asked.append(True)
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", no_job)
    kvlab.join_hosts()
    assert not asked
    monkeypatch.setattr(hosts, "_has_tpu", lambda: True)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "alone-in-its-slice")
    kvlab.join_hosts()
    assert asked
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="coordinator_address"):
        kvlab.join_hosts()


def test_hosts_that_have_not_joined_are_not_all_first_and_cannot_save(monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert not hosts.is_first()
    with pytest.raises(kvlab.KvlabError, match="join_hosts"):
        hosts.require_joined()


@pytest.mark.parametrize(("tasks", "warns"), [(2, True), (16, False)])
def test_a_slurm_step_is_told_of_idle_gpus(monkeypatch, caplog, tasks, warns):
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)
    for name, value in {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": 2, "GPUS_ON_NODE": 8}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    kvlab.join_hosts()
    assert ("7 of a node's 8 stay idle" in caplog.text) == warns


OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
MPICH = {"PMI_SIZE": 4, "PMI_RANK": 3, "MPI_LOCALRANKID": 1}


@pytest.fixture
def launched(monkeypatch):
    """Sets a launcher's variables, and returns the calls by which JAX is then asked to join."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *x, **y: calls.append((x, y)))

    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return calls

    return launch


@pytest.mark.parametrize(
    ("variables", "count", "gpu"),
    [
        (OPEN_MPI, None, 1),
        (MPICH | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1}, None, 1),
        ({"WORLD_SIZE": 4, "RANK": 3}, None, None),
        ({"JAX_NUM_PROCESSES": 4, "JAX_PROCESS_ID": 3}, None, None),
        ({"LWS_GROUP_SIZE": 4, "LWS_WORKER_INDEX": 3}, None, None),
        ({"JOB_COMPLETION_INDEX": 3}, 4, None),
    ],
)
def test_a_launched_process_is_refused_until_it_has_a_coordinator(launched, variables, count, gpu):
    calls = launched(variables)
    with pytest.raises(kvlab.KvlabError, match=f"--coordinator .* unset {next(iter(variables))}"):
        kvlab.join_hosts()
    with pytest.raises(kvlab.KvlabError, match="join_hosts"):
        Trainer(None, None).run()
    kvlab.join_hosts("127.0.0.1:1", count)
    ((place, options),) = calls
    assert (place, options["local_device_ids"]) == (("127.0.0.1:1", 4, 3), gpu)


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        (OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}, True),
        (MPICH | {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 3}, True),
        ({"OMPI_COMM_WORLD_SIZE": 1, "OMPI_COMM_WORLD_RANK": 0}, False),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, False),
    ],
)
def test_jax_joins_the_jobs_that_it_knows_and_a_lone_process_goes_on(launched, variables, joins):
    calls = launched(variables)
    kvlab.join_hosts()
    assert calls == [((), {})] * joins


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_hangup_stops_a_run_unless_it_is_ignored(under_nohup):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else lambda *_: None)
    status, stops = None, []
    try:
        with interrupts.deferred() as should_stop:
            os.kill(os.getpid(), signal.SIGHUP)
            stops = [should_stop(), should_stop()]
    except SystemExit as stopped:
        status = stopped.code
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (stops[1], status) == ((False, None) if under_nohup else (True, 128 + signal.SIGHUP))
