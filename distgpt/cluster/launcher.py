"""What the program that started this process says about the job, before any MPI is loaded."""

import os
from typing import NamedTuple


class Launcher(NamedTuple):
    name: str
    tasks: int | None  # None if only MPI can tell
    more_cpus: str  # the flag that lets a rank use `{cpus}` CPUs


# Slurm comes last, because inside a job `mpiexec` starts its own daemons with `srun`.
_COUNTS = (
    ("OMPI_COMM_WORLD_SIZE", "Open MPI's mpiexec", "mpiexec --bind-to none"),
    ("PMI_SIZE", "mpiexec", "mpiexec -bind-to none"),
    ("SLURM_STEP_NUM_TASKS", "srun", "srun --cpus-per-task={cpus}"),
)
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID")


def launcher() -> Launcher | None:
    for variable, name, more_cpus in _COUNTS:
        if (count := os.environ.get(variable, "")).isdecimal():
            # `srun --mpi=pmi2` sets PMI_SIZE too. Unlike MPICH's mpiexec, it also names the job.
            if variable == "PMI_SIZE" and "PMI_JOBID" in os.environ and _COUNTS[-1][0] in os.environ:
                continue
            return Launcher(name, int(count), more_cpus)
    if any(variable in os.environ for variable in _RANKS):
        return Launcher("an MPI launcher", None, "the launcher's flag that turns CPU binding off")
    return None


def has_company() -> bool:
    """Whether other tasks may have been started with this one."""
    found = launcher()
    return found is not None and found.tasks != 1
