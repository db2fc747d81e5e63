"""Multi-host jobs: starts `jax.distributed`, and shares values and errors across processes."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kvlab.errors import KvlabError

_MESSAGE_BYTES = 2048


def join_hosts(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins the other processes of this job. Call it before anything else uses JAX.

    With no arguments it joins a Cloud TPU pod or a Slurm step, and elsewhere does nothing.

    Args:
        coordinator: HOST:PORT of process 0.
        num_processes, process_id: How many there are, and which this is, from 0.
    """
    if is_joined():
        return
    if coordinator is None and num_processes is None and process_id is None:
        if _in_slurm_step() or _on_tpu_pod():
            jax.distributed.initialize()
        return
    if coordinator is None or num_processes is None or process_id is None:
        raise KvlabError("Give all of --coordinator, --num-processes and --process-id, or none.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 <= process_id < num_processes):
        raise KvlabError(
            "--coordinator takes HOST:PORT, and --process-id counts from 0 to --num-processes - 1."
        )
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
    )


def _in_slurm_step() -> bool:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def _on_tpu_pod() -> bool:
    """Detects a possible TPU pod from the local environment, without a network request.

    Only GKE, Colab and Kaggle list the workers. Elsewhere any machine with TPU chips counts.
    """
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    if workers := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    return bool(chips) and importlib.util.find_spec("libtpu") is not None


def is_joined() -> bool:
    return jax.distributed.is_initialized()


def is_first() -> bool:
    """Returns whether this is process 0, which writes files and reports progress."""
    return not is_joined() or jax.process_index() == 0


def gather(message: str) -> list[str]:
    """All-gathers a short string from every process. Blocks until all of them have called it."""
    if jax.process_count() == 1:
        return [message]
    padded = np.frombuffer(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row.tobytes().decode(errors="replace").strip() for row in rows]


@contextlib.contextmanager
def together(kind: type[KvlabError] = KvlabError) -> Iterator[None]:
    """Raises an error of type `kind` from any process in all of them, so that none hangs."""
    try:
        yield
    except kind as error:
        gather(str(error))
        raise
    if message := next(filter(None, gather("")), None):
        raise kind(message)


def largest(number: int) -> Any:
    """Returns the maximum of `number` over all processes, without blocking until it is read."""
    if jax.process_count() == 1:
        return number
    sharding, reduce = _across_devices()
    local = np.full(jax.local_device_count(), number, np.int32)
    return reduce(jax.make_array_from_process_local_data(sharding, local))


@functools.cache
def _across_devices() -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array(jax.devices()), ("device",))
    reduce = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("device")), reduce


def fetch(x: Any) -> np.ndarray:
    """Copies a whole array to the host, even a multi-host one. Every process must call it."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
