"""Everything that only Linux offers. Elsewhere each function does nothing, and says so by its result."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
HELD = (("total_rss", "total_shmem"), ("anon", "shmem"))  # in `memory.stat`, of cgroup versions 1 and 2
IS_LINUX = sys.platform == "linux"


def request_amx() -> bool:
    """Ask for the AMX registers, as each process must. A kernel or a sandbox may refuse."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return IS_LINUX and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def die_with_parent() -> None:
    """Be killed when the parent ends. Unlike watching a pipe, this also works on a frozen process."""
    if IS_LINUX:
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def thread_clock() -> Callable[[], float | None]:
    """A function with which any thread can read the CPU time of this one, for as long as this one lives."""
    clock = time.pthread_getcpuclockid(threading.get_ident()) if IS_LINUX else None

    def read() -> float | None:
        with contextlib.suppress(OSError):
            return None if clock is None else time.clock_gettime(clock)
        return None

    return read


def nameless_file(size: int) -> int | None:
    """A descriptor of memory that has no name, and so cannot leak or be deleted under its users."""
    # Through libc, because many builds of CPython, conda's among them, have no `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if IS_LINUX else None
    close_on_exec = 1
    descriptor = int(create(b"distgpt", close_on_exec)) if create else -1
    if descriptor < 0:  # An old libc lacks the call, and a sandbox may refuse it.
        return None
    os.posix_fallocate(descriptor, 0, size)  # An error now is better than SIGBUS later.
    return descriptor


def huge_pages(size: int) -> mmap.mmap | None:
    """Private memory in 2 MB pages, where the kernel has them: matrices then miss the TLB far less."""
    if not IS_LINUX:
        return None
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def allowed_cpus() -> frozenset[int] | None:
    return frozenset(os.sched_getaffinity(0)) if IS_LINUX else None


def allowed_cores() -> int | None:
    """The physical cores behind the CPUs that this process may run on."""
    if not IS_LINUX:
        return None
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except OSError:
        return None


def memory_left() -> int | None:
    """The bytes that this process's container or batch job may still take. Cached files can make way."""
    left = []
    for folder, (limit, *_) in _limits("memory", "memory.max", "memory.limit_in_bytes"):
        held = 0
        with contextlib.suppress(OSError):
            lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
            held = sum(int(size) for name, size in lines if name in HELD[(folder / "memory.max").exists()])
        left.append(max(0, int(limit) - held))
    return min(left, default=None)


def cpu_limit() -> float | None:
    """The CPUs' worth of time that this process's container may use."""
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")
    return min((int(quota) / int(period) for _, (quota, period) in quotas), default=None)


def _limits(controller: str, version2: str, version1: str) -> Iterator[tuple[Path, list[str]]]:
    """Each cgroup that sets a limit, from this process's own upwards, with the words in the named files."""
    if not (IS_LINUX and MEMBERSHIP.exists()):
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (CGROUPS / controller, version1) if controllers else (CGROUPS, version2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError):
                words = " ".join((root / folder / name).read_text() for name in names.split()).split()
                if words[0].isdigit():  # Not "max" or "-1"
                    yield root / folder, words
