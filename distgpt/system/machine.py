"""How many CPUs and how much memory this process may really use."""

import math
import os

import psutil

from distgpt.errors import NoRoomError
from distgpt.system import linux
from distgpt.system.formatting import format_bytes


def usable_cpus() -> int:
    """Hardware threads, within this process's affinity and its container's quota."""
    allowed = os.process_cpu_count() or 1
    return max(1, min(allowed, math.ceil(linux.cpu_limit() or allowed)))


def usable_cores() -> int:
    """Two threads of one core share its multipliers, so a second worker there gains nothing."""
    return min(usable_cpus(), linux.allowed_cores() or psutil.cpu_count(logical=False) or usable_cpus())


def free_memory() -> int:
    available, left = int(psutil.virtual_memory().available), linux.memory_left()
    return available if left is None else min(available, left)


def require_memory(needed: int, cure: str) -> None:
    if needed > (free := free_memory()):
        raise NoRoomError(
            f"This needs about {format_bytes(needed)} of memory, and {format_bytes(free)} is free. {cure}"
        )
