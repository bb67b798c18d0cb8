"""What Numba needs to know to compile the model as it stands: its buffers, and fast primitives.

A buffer becomes a bare pointer. The python engine checks every index; compiled code checks none.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from distgpt.engine.matmul.instructions import WRITERS
from distgpt.engine.matmul.vectors import FLOAT, I32, I64
from distgpt.model import primitives

# Sums may be reordered, to fill vectors. NaN and infinity keep their meaning: the trainer looks for them.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "_nrt": False}
OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
IN_ORDER = OPTIONS | {"fastmath": {"contract"}}
EXACT = OPTIONS | {"fastmath": False}

single = np.float32


def operation(signature: Callable[..., Any], write: Callable[..., Any]) -> Any:
    """A function of one argument or two that compiles to `write(builder, *arguments)`."""

    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return write(builder, *arguments)

    if write.__code__.co_argcount == 2:
        return intrinsic(lambda _, x: (signature(x), lower))
    return intrinsic(lambda _, x, y: (signature(x, y), lower))


def external(writer: Callable[..., None]) -> Any:
    """The function that `writer` writes in LLVM, to be called from compiled Python."""
    return types.ExternalFunction(writer.__name__, types.void(*[types.int64] * WRITERS[writer]))


def relaxed(name: str, *flags: str) -> Callable[..., Any]:
    """A call of one of LLVM's functions of floats, which may take the liberties in `flags`."""

    def call(builder: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(FLOAT, [FLOAT] * len(arguments))
        return builder.call(builder.module.declare_intrinsic(name, [FLOAT], kind), arguments, fastmath=flags)

    return call


advanced = operation(
    lambda pointer, _: pointer(pointer, types.int64), lambda b, pointer, n: b.gep(pointer, [n])
)
address = operation(types.int64, lambda b, pointer: b.ptrtoint(pointer, I64))
bits_of = operation(lambda _: types.int32(types.float32), lambda b, x: b.bitcast(x, I32))
from_bits = operation(lambda _: types.float32(types.int32), lambda b, x: b.bitcast(x, FLOAT))
maximum = operation(
    lambda *_: types.float32(types.float32, types.float32),
    lambda b, x, y: relaxed("llvm.maxnum", "nnan", "nsz")(b, x, y),
)
quick_root = operation(
    lambda _: types.float32(types.float32), lambda b, x: relaxed("llvm.sqrt", "afn", "ninf", "nsz")(b, x)
)

# For threads that share a buffer. Each acts on its first integer, and `atomic_add` returns what that was.
integers = operation(types.CPointer(types.int64), lambda b, pointer: b.bitcast(pointer, I64.as_pointer()))
floats_at = operation(
    lambda _: types.CPointer(types.float32)(types.int64), lambda b, x: b.inttoptr(x, FLOAT.as_pointer())
)
atomic_read = operation(types.int64, lambda b, pointer: b.load_atomic(pointer, "acquire", 8))
atomic_write, atomic_add = (
    operation(
        lambda pointer, _: types.int64(pointer, types.int64),
        lambda b, pointer, n, name=name: b.atomic_rmw(name, pointer, n, "acq_rel"),
    )
    for name in ("xchg", "add")
)


@overload(operator.getitem, jit_options=OPTIONS, strict=False)
def _slice(buffer: Any, part: Any) -> Any:
    if isinstance(buffer, types.CPointer) and isinstance(part, types.SliceType):
        return lambda buffer, part: advanced(buffer, part.start)
    return None


overload(primitives.real, jit_options=OPTIONS)(lambda x: lambda x: single(x))
overload(primitives.larger, jit_options=OPTIONS)(lambda a, b: lambda a, b: maximum(a, b))
overload(primitives.root, jit_options=OPTIONS)(lambda x: lambda x: quick_root(x))
overload(primitives.whole, jit_options=OPTIONS)(lambda x: lambda x: np.int32(x))
overload(primitives.announce, jit_options=OPTIONS)(
    lambda counter, value: lambda counter, value: atomic_write(counter, value)
)

LOG2_E = single(math.log2(math.e))
ROUNDER = single(1.5 * 2**23)  # A sum with this has no bits left for a fraction.
C1, C2, C3, C4, C5, C6 = (single(math.log(2) ** n / math.factorial(n)) for n in range(1, 7))


def exp(x: Any) -> Any:
    """2^n 2^r, with n whole and r within a half: n goes into a float's exponent, r into Taylor's series.

    The C library's `exp` takes one number at a time; this fills vectors. It is exactly 0 below -88.
    """
    power = x * LOG2_E
    power = single(-127) if power < single(-127) else power
    rounded = power + ROUNDER
    r = power - (rounded - ROUNDER)
    series = single(1) + r * (C1 + r * (C2 + r * (C3 + r * (C4 + r * (C5 + r * C6)))))
    return series * from_bits(np.int32((bits_of(rounded) + 127) << 23))


overload(primitives.exp, jit_options=IN_ORDER, strict=False)(lambda x: exp)
