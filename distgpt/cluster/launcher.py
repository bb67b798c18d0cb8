"""What the program that started this process says about the job, before any MPI is loaded."""

__lazy_modules__ = ["psutil"]

import os
from typing import NamedTuple

import psutil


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
            if variable == "PMI_SIZE" and _srun_set_pmi_size():
                continue
            return Launcher(name, 1 if name == "srun" and _in_srun_shell() else int(count), more_cpus)
    if any(variable in os.environ for variable in _RANKS):
        return Launcher("an MPI launcher", None, "the launcher's flag that turns CPU binding off")
    return None


def _srun_set_pmi_size() -> bool:
    """`srun --mpi=pmi2` also names the job. MPICH's mpiexec may inherit that, but counts its local ranks."""
    from_srun = "PMI_JOBID" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ
    return from_srun and "MPI_LOCALNRANKS" not in os.environ


def _in_srun_shell() -> bool:
    """Whether this command was typed into the shell of `srun -n 16 --pty bash`, and so runs only once.

    The tasks of an srun typed into that shell inherit SLURM_PTY_PORT, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0" or os.name != "posix":
        return False
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        # An interactive shell gives each command a process group of its own. With `srun --pty python ...`
        # or a script that wraps it, every task runs this command, in the group of the task.
        return os.getpgid(task) != os.getpgrp() and psutil.Process(task).terminal() is not None
    except KeyError, ValueError, OSError, psutil.Error:  # A container may hide the task's process.
        return psutil.Process().terminal() is not None


def is_distributed() -> bool:
    """Whether other tasks may have been started with this one."""
    found = launcher()
    return found is not None and found.tasks != 1
