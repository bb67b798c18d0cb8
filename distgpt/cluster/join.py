"""Finding the other ranks. One task loads no MPI, and several never become separate runs."""

import contextlib
import faulthandler
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

from distgpt.cluster.group import Group
from distgpt.cluster.launcher import Launcher, is_distributed, launcher
from distgpt.cluster.link import Link
from distgpt.cluster.ranks import Ranks
from distgpt.errors import InputError
from distgpt.options import duration

TIMEOUT_VARIABLE = "DISTGPT_RANK_TIMEOUT"
START_TIMEOUTS = 5  # Many interpreters that start from one filesystem may be far apart.


def join() -> Ranks:
    link = _link(launcher()) if is_distributed() else None
    return Group(link) if link else Ranks()


@functools.cache
def _link(started: Launcher) -> Link | None:
    tasks, timeout = f"{started.name} started {started.tasks or 'its'} tasks", _timeout()
    mpi = _load_mpi(tasks)
    library = " ".join(mpi.Get_library_version().partition("\n")[0].partition(",")[0].split())
    mismatch = InputError(
        f"{tasks}, but they cannot find each other through the MPI library that mpi4py loads ({library}). "
        "Use that library's own mpiexec, or srun with --mpi=pmix or --mpi=pmi2."
    )
    if started.name.startswith("Open MPI") and library.startswith("MPICH"):
        raise mismatch  # Starting MPI would end the process, with a message for experts.
    with _at_most(START_TIMEOUTS * timeout):
        if not mpi.Is_initialized():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "suspicious MPI")  # The next lines settle that.
                mpi.Init_thread()
        size = mpi.COMM_WORLD.Get_size()
        if started.tasks not in (None, size):
            raise mismatch
        return Link(mpi, timeout) if size > 1 else None


def _load_mpi(tasks: str) -> Any:
    """Without starting it yet."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except ModuleNotFoundError:
        cause, cure = "is not installed", "pip install mpi4py"
    except ImportError, RuntimeError, OSError:
        cause, cure = "cannot load an MPI library", "Load the cluster's MPI module"
    else:
        return MPI
    raise InputError(
        f"{tasks}, but mpi4py {cause}, so they cannot train one model. {cure}, or start one task."
    )


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "60s"
    with contextlib.suppress(ValueError):
        if 1 <= (seconds := duration(text)) <= 86400:
            return seconds
    raise InputError(f"{TIMEOUT_VARIABLE} must be a time from 1s to 1d, not {text!r:.60}.")


@contextlib.contextmanager
def _at_most(seconds: float) -> Iterator[None]:
    """MPI's start waits for all ranks and holds the GIL, so no Python code could end it. This timer can."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
