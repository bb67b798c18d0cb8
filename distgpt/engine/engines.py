"""Choosing an engine and a precision, and running the model's functions with them."""

__lazy_modules__ = ["distgpt.engine.compiled"]

import mmap
from array import array
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, cast

from distgpt.engine.compiled import Library, address_of, machine_code
from distgpt.engine.kernels import SCRATCH_FLOATS
from distgpt.engine.target import BITS, Target, this_machine
from distgpt.errors import DistgptError, Logger, silent
from distgpt.model.activations import Batch, Capacity, Workspace, workspace_size, workspaces
from distgpt.model.initialization import fill_random
from distgpt.model.matrix import Floats, Matrix, matrix
from distgpt.model.parameters import Shape
from distgpt.model.primitives import Arithmetic, matmul
from distgpt.system import linux

ITEM_BYTES = {"f": 4, "d": 8, "q": 8}
HUGE_PAGE = 2 << 20
MIN_REDUCED_PRECISION_WIDTH = 64  # Narrower models gain little from rounding.
SMALL_HEAD = 32  # Up to this size, scaling attention's factors for int8 costs more than the product saves.


class Engine:
    """`engine[function]` is that function of the model as this engine runs it. This one just runs it."""

    name = "python"

    def __getitem__[Kernel: Callable[..., Any]](self, kernel: Kernel) -> Kernel:
        return kernel

    def resolve_precision(self, asked: str, width: int, log: Logger = silent) -> str:
        if asked not in ("auto", "fp32"):
            log(f"The python engine has no {asked} products. Using fp32.")
        return "fp32"

    def describe(self, precision: str) -> str:
        return "python engine, fp32"

    def bits(self, precision: str, shape: Shape) -> tuple[int, int]:
        """For the products with weights, and for attention's."""
        return 32, 32

    def arithmetic(self, bits: int, prepacked: Sequence[tuple[Floats, Matrix]] = ()) -> Arithmetic:
        """`prepacked` has packed copies, each with the matrix that it is of."""
        return Arithmetic(bits, allocate(SCRATCH_FLOATS), allocate(1, "q"))

    def caching(self) -> Engine:
        """For a caller that passes the same arguments again and again. It keeps them alive while it lives."""
        return self

    def workspaces(
        self,
        shape: Shape,
        capacity: Capacity,
        precision: str = "fp32",
        item: str = "f",
        poisoned: bool = False,
        prepacked: Sequence[tuple[Floats, Matrix]] = (),
    ) -> Callable[[int], Workspace]:
        """A function from a batch's rows to its workspace."""
        memory = allocate(workspace_size(shape, capacity), item, poisoned)
        linear_bits, attention_bits = self.bits(precision, shape)
        linear = self.arithmetic(linear_bits, prepacked)
        attention = self.arithmetic(attention_bits)._replace(scratch=linear.scratch)
        return workspaces(memory, shape, capacity, linear, attention)


class CompiledEngine(Engine):
    """Pickles as its machine code, so workers run exactly what the server checked."""

    name = "compiled"

    def __init__(self, target: Target, code: bytes) -> None:
        self.target, self._code = target, code
        self._library = Library(target, code)
        self._functions: dict[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledEngine, (self.target, self._code)

    def caching(self) -> Engine:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _functions={})
        return twin

    def __getitem__[Kernel: Callable[..., Any]](self, kernel: Kernel) -> Kernel:
        functions = {} if self._functions is None else self._functions
        if kernel not in functions:
            functions[kernel] = self._library.function(kernel)
        return cast(Kernel, functions[kernel])

    def resolve_precision(self, asked: str, width: int, log: Logger = silent) -> str:
        """What was asked for if this CPU has it and it works, or else fp32. `auto` asks for the fastest."""
        if not self.passes_self_test("fp32"):
            raise DistgptError(f"The {self.target.fp32} product is wrong on this CPU. Use --engine python.")
        if asked == "auto":
            # AMX multiplies so fast that int8 would lose more in scaling its factors than it gains.
            fastest = "bf16" if self.target.bf16 == "AMX" else "int8"
            is_worthwhile = width >= MIN_REDUCED_PRECISION_WIDTH and self.target.path(fastest)
            asked = fastest if is_worthwhile else "fp32"
        if not self.target.path(asked):
            log(f"The compiled engine has no {asked} products on this CPU. Using fp32.")
            return "fp32"
        for needed in ("int8", "bf16") if asked == "int8" else (asked,):  # Attention may use bf16.
            if self.target.path(needed) and not self.passes_self_test(needed):
                log(f"The {needed} product ({self.target.path(needed)}) is wrong on this CPU. Using fp32.")
                return "fp32"
        return asked

    def passes_self_test(self, precision: str) -> bool:
        """Try one product, with whole tiles and broken ones, against the plain loop."""
        a, b, expected, result = (matrix(allocate(35 * 35), 35, 35) for _ in range(4))
        fill_random(a, 1, 0)
        fill_random(b, 2, 0)
        arithmetic = self.arithmetic(BITS[precision])
        matmul(expected, a, b, False, arithmetic)
        self[matmul](result, a, b, False, arithmetic)
        tolerance = 1e-6 if precision == "fp32" else 6e-3  # The results are about 0.06.
        return all(abs(x - y) < tolerance for x, y in zip(result.data, expected.data, strict=True))

    def describe(self, precision: str) -> str:
        return f"compiled engine, {precision} ({self.target.path(precision)})"

    def bits(self, precision: str, shape: Shape) -> tuple[int, int]:
        if precision == "int8" and (shape.width // shape.heads <= SMALL_HEAD or self.target.int8 == "AMX"):
            return 8, 16 if self.target.bf16 else 32
        return BITS[precision], BITS[precision]

    def arithmetic(self, bits: int, prepacked: Sequence[tuple[Floats, Matrix]] = ()) -> Arithmetic:
        entries = [
            (address_of(m.data), m.rows, m.cols, m.row_stride, address_of(copy)) for copy, m in prepacked
        ]
        table = memoryview(array("q", [*chain.from_iterable(entries), 0]))
        return super().arithmetic(bits)._replace(prepacked=table)


def load_engine(name: str, log: Logger = silent) -> Engine:
    if name == "python":
        return Engine()
    try:
        target = this_machine()
        return CompiledEngine(target, machine_code(target, log))
    except ImportError as error:
        raise DistgptError(
            f"The compiled engine cannot start: {error}. --engine python needs no compiler."
        ) from None


def allocate(count: int, item: str = "f", poisoned: bool = False) -> Any:
    """A private buffer of zeros, or if `poisoned` of NaN. Its pages are claimed only as they are written."""
    size = count * ITEM_BYTES[item]
    memory = (linux.huge_pages(size + HUGE_PAGE) if size >= HUGE_PAGE else None) or mmap.mmap(-1, size + 1)
    if poisoned:
        memory[:size] = b"\xff" * size
    return memoryview(memory)[:size].cast(cast(Any, item))


def empty_batch(rows: int) -> Batch:
    return Batch(0, *(allocate(rows, "q") for _ in Batch._fields[1:]))
