"""Which instructions multiply matrices on a CPU. That depends on its features, and never on a timing."""

__lazy_modules__ = ["llvmlite.binding"]

import os
from typing import NamedTuple

import llvmlite.binding as llvm

from distgpt.errors import InputError
from distgpt.system import linux

BITS = {"fp32": 32, "bf16": 16, "int8": 8}
CAP_VARIABLE = "DISTGPT_CPU"

AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AMX = {"amx-tile", "amx-bf16", "amx-int8"}

# For each value of CAP_VARIABLE, how the names of the features that it turns off begin.
_BEYOND_AVX512 = ("amx", "avx10")
_BEYOND_VNNI = (*_BEYOND_AVX512, "avx512bf16", "avx512fp16")
_BEYOND_AVX_VNNI = (*_BEYOND_AVX512, "avx512", "evex")
CAPS = {
    "amx": (),
    "avx512": _BEYOND_AVX512,
    "avx512-vnni": _BEYOND_VNNI,
    "avx512-base": (*_BEYOND_VNNI, "avx512vnni", "avxvnni"),
    "avx-vnni": _BEYOND_AVX_VNNI,
    "avx2": (*_BEYOND_AVX_VNNI, "avxvnni"),
    "sdot": (),
    "baseline": ("amx", "avx", "evex", "fma", "f16c", "vaes", "vpclmul", "xop", "sha512", "dotprod", "sve"),
}


class Target(NamedTuple):
    """A CPU as LLVM knows it, and its path for each precision ("" where it has none)."""

    cpu: str
    features: str
    fp32: str
    bf16: str
    int8: str

    def path(self, precision: str) -> str:
        return str(getattr(self, precision))


def target_for(cpu: str, features: set[str], amx_allowed: bool) -> Target:
    bf16 = int8 = ""
    if features >= AVX512:
        fp32, int8 = "AVX-512", "VNNI" if "avx512vnni" in features else "AVX-512"
        if amx_allowed and features >= AMX:
            bf16 = int8 = "AMX"
        # Intel's vdpbf16ps is no faster than its float32. Of the CPUs that have it, only AMD's have SSE4a.
        elif features >= {"avx512bf16", "sse4a"}:
            bf16 = "AVX512-BF16"
    elif features >= {"avx2", "fma"}:
        fp32, int8 = "AVX2", "AVX-VNNI" if "avxvnni" in features else "AVX2"
    elif features & {"neon", "dotprod"}:
        fp32, int8 = "NEON", "SDOT" if "dotprod" in features else ""
    else:
        fp32 = "portable"
    return Target(cpu, ",".join(f"+{name}" for name in sorted(features)), fp32, bf16, int8)


def this_machine() -> Target:
    cap = os.environ.get(CAP_VARIABLE, "").strip().lower()
    if cap and cap not in CAPS:
        raise InputError(f"{CAP_VARIABLE} must be one of {', '.join(CAPS)}, not {cap!r:.60}.")
    flags = {name: has and not name.startswith(CAPS.get(cap, ())) for name, has in _host_features().items()}
    features = {name for name, has in flags.items() if has}
    target = target_for(llvm.get_host_cpu_name(), features, features >= AMX and linux.request_amx())
    # Name the absent ones too: a virtual machine may hide what the CPU's name implies.
    return target._replace(features=",".join("-+"[flags[name]] + name for name in sorted(flags)))


def _host_features() -> dict[str, bool]:
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system. The CPU's name implies them.
        return {}
