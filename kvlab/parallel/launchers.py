"""Detects job launchers, such as Slurm, MPI and Kubernetes, by their environment variables."""

import os
from dataclasses import dataclass

from kvlab.errors import KvlabError


@dataclass(frozen=True)
class Launcher:
    """A program that starts processes, and the names of the variables that it gives each."""

    name: str
    count: str | None  # None: it does not say how many there are
    index: str
    local_index: str | None = None  # among the processes of one machine

    @property
    def place(self) -> tuple[int | None, int | None]:
        """The number of processes, and this one's index."""
        return number_in(self.count), number_in(self.index)

    @property
    def started_several(self) -> bool:
        return (number_in(self.count) or 0) > 1 if self.count else number_in(self.index) is not None


SLURM = Launcher("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
OPEN_MPI = Launcher(
    "Open MPI", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"
)
# The innermost first: mpirun may itself run under Slurm or Kubernetes.
_LAUNCHERS = (
    Launcher("torchrun or Kubeflow", "WORLD_SIZE", "RANK", "LOCAL_RANK"),
    Launcher("A JAX launcher", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"),
    OPEN_MPI,
    Launcher("MVAPICH", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    Launcher("MPI", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    SLURM,
    Launcher("Kubernetes (LeaderWorkerSet)", "LWS_GROUP_SIZE", "LWS_WORKER_INDEX"),
    Launcher("Kubernetes (an indexed Job)", None, "JOB_COMPLETION_INDEX"),
)


def number_in(variable: str | None) -> int | None:
    text = os.environ.get(variable or "", "")
    return int(text) if text.isdecimal() else None


def find_launcher() -> Launcher | None:
    """Returns what started this process as one of several, if anything did."""
    found = next((x for x in _LAUNCHERS if x.started_several), None)
    # srun sets MPI's variables too.
    return SLURM if found and found.count and found.place == SLURM.place else found


def separate_copy(launcher: Launcher, how_to_join: str) -> KvlabError:
    """Returns the refusal of a process that would otherwise run alone, beside its copies."""
    variables = " and ".join(x.count or x.index for x in _LAUNCHERS if x.started_several)
    return KvlabError(
        f"{launcher.name} started this process as part of a job, and without joining the others "
        f"it would run as a separate copy. {how_to_join} If it is meant to run alone, unset "
        f"{variables}."
    )
