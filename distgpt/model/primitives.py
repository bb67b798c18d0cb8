"""The few operations that an engine may replace with faster ones. These are their definitions."""

import math
from typing import NamedTuple

from distgpt.model.matrix import Floats, Integers, Matrix, row, transposed


class Arithmetic(NamedTuple):
    """What a fast `matmul` may do: round its factors to `bits` (32, 16 or 8), and use `scratch`."""

    bits: int
    scratch: Floats
    prepacked: Integers  # where it finds right factors that were rounded in advance


def matmul(out: Matrix, a: Matrix, b: Matrix, accumulate: bool, arithmetic: Arithmetic) -> None:
    """out[i, j] = sum over k of a[i, k] * b[k, j]. Adds to `out` if `accumulate`, else overwrites."""
    columns = _as_lists(transposed(b))
    for i, left in enumerate(_as_lists(a)):
        result = row(out, i)
        for j, right in enumerate(columns):
            result[j] = math.sumprod(left, right) + (result[j] if accumulate else 0.0)


def _as_lists(m: Matrix) -> list[list[float]]:
    return [list(m.data[i * m.row_stride :: m.col_stride][: m.cols]) for i in range(m.rows)]


def real(x: float) -> float:
    """`x` at the buffers' precision. Compiled, a bare literal would widen float32 arithmetic."""
    return x


def exp(x: float) -> float:
    """e to the power `x`, for `x` of at most zero."""
    return math.exp(x)


def root(x: float) -> float:
    """The square root, where the last bit or two do not matter."""
    return math.sqrt(x)


def whole(x: float) -> int:
    """`x` without its fraction. Compiled, it has 32 bits, and so fills vectors as floats do."""
    return int(x)


def larger(a: float, b: float) -> float:
    return a if a > b else b


def announce(counter: Integers, value: int) -> None:
    """Set a counter. Another process that sees the new value also sees all that was written before it."""
    counter[0] = value
