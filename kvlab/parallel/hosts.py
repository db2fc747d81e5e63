"""Multi-host jobs: starts `jax.distributed`, and shares values and errors across processes."""

import contextlib
import functools
import importlib.util
import logging
import os
import signal
import threading
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized  # JAX has no public way to ask
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kvlab.errors import KvlabError, command_flags
from kvlab.parallel import launchers
from kvlab.parallel.compilation_cache import write_on_every_host
from kvlab.parallel.launchers import Launcher

_MESSAGE_BYTES = 2048


def join_hosts(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins the other processes of this job. Call it before anything else uses JAX.

    With no arguments it joins a TPU job, a Slurm step or an Open MPI 4 job, and a lone process does
    nothing. A process of any other MPI or Kubernetes job is refused without a `coordinator`.

    Args:
        coordinator: HOST:PORT of process 0.
        num_processes, process_id: How many there are, and which this is, from 0. By default, what
            the launcher's environment variables say.
    """
    if is_joined():
        return
    launcher, on_sigterm = launchers.find_launcher(), signal.getsignal(signal.SIGTERM)
    if coordinator is None and num_processes is None and process_id is None:
        _join_detected_job(launcher)
    else:
        _join_stated_job(launcher, coordinator, num_processes, process_id)
    if is_joined():
        write_on_every_host()
        # JAX has taken SIGTERM for a notice of pre-emption, which nothing here polls.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)


def _join_stated_job(
    launcher: Launcher | None, coordinator: str | None, count: int | None, index: int | None
) -> None:
    gpu = None
    if launcher:
        count = launcher.place[0] if count is None else count
        if index is None:
            index, gpu = launcher.place[1], launchers.number_in(launcher.local_index)
    if coordinator is None or count is None or index is None:
        raise KvlabError("Give all of --coordinator, --num-processes and --process-id, or none.")
    host, _, port = str(coordinator).rpartition(":")
    is_whole = isinstance(index, Integral) and isinstance(count, Integral)
    if not (host and port.isdecimal() and is_whole and 0 <= index < count):
        raise KvlabError(
            "--coordinator takes HOST:PORT, and --process-id counts from 0 to --num-processes - 1."
        )
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=gpu,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
    )


def _join_detected_job(launcher: Launcher | None) -> None:
    """Lets JAX detect the job. A lone Slurm task is left alone: JAX would give it only one GPU."""
    if launcher is launchers.SLURM:
        jax.distributed.initialize()
        _warn_of_idle_gpus(launcher.place[0] or 1)
        return
    if launcher is launchers.OPEN_MPI and "OMPI_MCA_orte_hnp_uri" in os.environ:  # gone in 5.0
        jax.distributed.initialize()
        return
    if _has_tpu():
        try:
            jax.distributed.initialize()
        except (ValueError, RuntimeError):  # there is no job, or JAX is in use already
            if jax.process_count() > 1:
                raise
    if launcher and not (is_joined() and jax.process_count() > 1):
        flags = "--coordinator HOST:PORT" + " --num-processes N" * (launcher.count is None)
        raise launchers.separate_copy(launcher, f"Give each {flags}, where HOST runs process 0.")


def _warn_of_idle_gpus(tasks: int) -> None:
    per_node = -(-tasks // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))
    used = per_node * jax.local_device_count()
    if used < (gpus := int(os.environ.get("SLURM_GPUS_ON_NODE", 0))) and is_first():
        logging.getLogger("kvlab").warning(
            "Each Slurm task takes one GPU, so %d of a node's %d stay idle. Use "
            "--ntasks-per-node=%d.",
            *(gpus - used, gpus, gpus),
        )


def _has_tpu() -> bool:
    """Returns whether JAX will use TPU chips. It makes no network request."""
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")]
    return bool(chips) and importlib.util.find_spec("libtpu") is not None


def is_joined() -> bool:
    return jax.distributed.is_initialized()


def is_first() -> bool:
    """Returns whether this is process 0, which writes files and reports progress.

    The hosts of a TPU pod have their indices even if they have not joined. But asking starts the
    devices and waits for all hosts, which work that needs no device should not do.
    """
    return not (is_joined() or backends_are_initialized()) or jax.process_index() == 0


def require_joined() -> None:
    if jax.process_count() > 1 and not is_joined():
        raise KvlabError(
            f"This job's {jax.process_count()} hosts have not joined, so they cannot save "
            "together. Call kvlab.join_hosts() before anything else uses JAX."
        )


def refuse_separate_copies() -> None:
    """Refuses to go on in one of a job's several processes, if it has not joined the others."""
    if not is_joined() and (launcher := launchers.find_launcher()):
        remedy = "Call kvlab.join_hosts() before anything else uses JAX."
        raise launchers.separate_copy(
            launcher, remedy if command_flags.get() is None else "Start this command only once."
        )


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
