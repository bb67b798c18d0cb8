"""The compiled engine at run time: fetch this machine's code from the cache, load it, and call it.

Workers load the finished object file with llvmlite alone, so they never pay for importing Numba.
"""

__lazy_modules__ = ["platformdirs"]

import ctypes
import operator
import os
import struct
import subprocess
import sys
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from distgpt.engine.kernels import (
    KERNELS,
    Kernel,
    dependencies,
    flattened,
    is_named_tuple,
    item_format,
    parameter_types,
    type_signature,
)
from distgpt.engine.prepacking import find_prepacked
from distgpt.engine.target import Target
from distgpt.errors import DistgptError
from distgpt.system import linux
from distgpt.system.caching import locked, read_checksummed, source_digest, write_checksummed
from distgpt.system.files import CACHE_VARIABLE, cache_folder, preferred_cache_folder, remove_staging

PACKAGE = Path(__file__).resolve().parent.parent
DIAGNOSED = 3  # The compiling process exits so if its output is a message for the user.
MAX_CACHED_ARGUMENTS = 128
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p)  # See `build.write_entry`.


def target_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    is_x86 = triple.startswith("x86")
    tuning = ["-prefer-256-bit", "-fast-vector-fsqrt"] if is_x86 else []
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(filter(None, [target.features, *tuning])),
        opt=3,
        reloc="static" if is_x86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


def code_name(target: Target) -> str:
    """Changes with the CPU, the compiler, and any edit to the kernels or to what they use."""
    compiler = [PACKAGE / "engine" / f"{name}.py" for name in ("build", "compiled", "dialect", "kernels")]
    fast_matmul = sorted(PACKAGE.glob("engine/matmul/*.py"))
    functions, constants = dependencies([*KERNELS, find_prepacked])
    sources = sorted({Path(function.__code__.co_filename) for function in functions})
    signatures = [[type_signature(kind) for kind in parameter_types(kernel)] for kernel in KERNELS]
    return source_digest(
        [*compiler, *fast_matmul, *sources], target, sys.platform, llvmlite.__version__, constants, signatures
    )[:24]


def code_folder() -> Path:
    return cache_folder("compiled", platformdirs.user_cache_path("distgpt"))


def machine_code(target: Target, log: Callable[[str], None]) -> bytes:
    """The object file for a CPU: from the cache, or compiled now, once for all who are waiting for it."""
    name = f"{code_name(target)}.o"
    preferred = preferred_cache_folder("compiled", platformdirs.user_cache_path("distgpt"))
    if code := read_checksummed(preferred / name):  # Even if it is read-only, as in a container's image.
        return code
    folder = code_folder()
    if code := read_checksummed(folder / name):
        return code
    log("Compiling the model for this CPU. This happens only once.")
    if folder != preferred:
        log(f"Cannot write in {preferred}, so the compiled code goes to {folder}.")
    try:
        with locked(folder):
            remove_staging(folder)
            if not (code := read_checksummed(folder / name)):
                code = _compile(target)
                write_checksummed(folder / name, code)
    except OSError as error:
        log(f"Cannot keep the compiled code in {folder} ({error.strerror}). {CACHE_VARIABLE} moves it.")
    return code or _compile(target)


def _compile(target: Target) -> bytes:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(PACKAGE.parent), *filter(None, sys.path)])
    command = [sys.executable, "-P", "-m", "distgpt.engine.build", *target]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode == DIAGNOSED:
        raise DistgptError(done.stdout.decode(errors="replace"))
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        raise DistgptError(f"Compiling failed: {cause[-1]}\n--engine python needs no compiler.")
    return done.stdout


class _BufferInfo(ctypes.Structure):
    """CPython's Py_buffer, which begins with the address."""

    _fields_ = [("address", ctypes.c_size_t), ("rest", ctypes.c_size_t * 11)]


def address_of(buffer: Any) -> int:
    if not buffer.readonly:
        return ctypes.addressof(_NOTHING.from_buffer(buffer))
    info = _BufferInfo()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), ctypes.byref(info), 0)
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(info))
    return int(info.address)


_NOTHING = ctypes.c_char * 0


class Library:
    """An object file, loaded into this process."""

    def __init__(self, target: Target, code: bytes) -> None:
        if "AMX" in (target.bf16, target.int8):
            linux.request_amx()
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._loader.finalize_object()

    def function(self, kernel: Kernel) -> Kernel:
        """The compiled twin of a kernel: the same arguments, and the same result."""
        entry: Any = ENTRY(self._loader.get_function_address(f"distgpt_{kernel.__name__}"))
        entry.loader = self._loader  # The machine code lives as long as its loader.
        packers = [_packer(kind) for kind in parameter_types(kernel)]
        returns = kernel.__annotations__["return"]
        result_type = ctypes.c_double if returns is float else ctypes.c_int64

        def call(*arguments: Any) -> Any:
            result = result_type()
            if entry(ctypes.byref(result), b"".join(map(operator.call, packers, arguments, strict=True))):
                raise RuntimeError(f"The compiled {kernel.__name__} raised an exception.")
            return result.value if returns else None

        return call


@cache
def _layout(kind: Any) -> struct.Struct:
    return struct.Struct("".join("d" if leaf is float else "q" for leaf in flattened([kind])))


def _packer(kind: Any) -> Callable[[Any], bytes]:
    """From an argument of this type to the bytes that the machine code reads: eight for each number."""
    pack = _layout(kind).pack
    if item_format(kind):
        return lambda buffer: pack(address_of(buffer))
    if not is_named_tuple(kind):
        return pack

    # Most named tuples come again and again. Each is kept with its bytes, so that its id stays its own.
    packed: dict[int, tuple[bytes, Any, list[Any]]] = {}

    def pack_tuple(argument: Any) -> bytes:
        if not (known := packed.get(id(argument))):
            if len(packed) >= MAX_CACHED_ARGUMENTS:
                packed.clear()
            tables: list[Any] = []
            known = packed[id(argument)] = pack(*_numbers(argument, [], tables)), argument, tables
        return known[0]

    return pack_tuple


def _numbers(values: Any, out: list[float], tables: list[Any]) -> list[float]:
    """Flatten named tuples into `out`. A list becomes the address of a table, which is added to `tables`."""
    for value in values:
        if type(value) is memoryview:
            out.append(address_of(value))
        elif isinstance(value, tuple):
            _numbers(value, out, tables)
        elif isinstance(value, list):
            tables.append(array("q", map(int, _numbers(value, [], tables))))
            out.append(tables[-1].buffer_info()[0])
        else:
            out.append(value)
    return out
