"""Which instructions multiply matrices on a CPU. That depends on its features, and never on a timing."""

__lazy_modules__ = ["llvmlite.binding"]

from typing import NamedTuple

import llvmlite.binding as llvm

from distgpt.system import linux

BITS = {"fp32": 32, "bf16": 16, "int8": 8}


class Target(NamedTuple):
    """A CPU as LLVM knows it, and its path for each precision ("" where it has none)."""

    cpu: str
    features: str
    fp32: str  # AVX-512 or BLAS
    bf16: str  # AMX or AVX512-BF16
    int8: str  # AMX or VNNI

    def path(self, precision: str) -> str:
        return str(getattr(self, precision))


def target_for(cpu: str, features: set[str], amx_allowed: bool) -> Target:
    wide = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= features
    amx = wide and amx_allowed and {"amx-bf16", "amx-int8", "avx512bf16", "avx512vnni"} <= features
    # Intel's vdpbf16ps is no faster than its float32. Of the CPUs that have it, only AMD's have SSE4a.
    dot = wide and {"avx512bf16", "sse4a"} <= features
    return Target(
        cpu,
        ",".join(f"+{feature}" for feature in sorted(features)),
        fp32="AVX-512" if wide else "BLAS",
        bf16="AMX" if amx else "AVX512-BF16" if dot else "",
        int8="AMX" if amx else "VNNI" if wide and "avx512vnni" in features else "",
    )


def this_machine() -> Target:
    try:
        flags = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system. The CPU's name implies them.
        flags = {}
    features = {name for name, present in flags.items() if present}
    target = target_for(llvm.get_host_cpu_name(), features, "amx-tile" in features and linux.request_amx())
    # Name the absent ones too: a virtual machine may hide what the CPU's name implies.
    return target._replace(features=flags.flatten() if flags else "")
