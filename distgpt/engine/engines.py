"""Choosing an engine and a precision, and running the model's functions with them."""

__lazy_modules__ = ["distgpt.engine.compiled", "threadpoolctl"]

import contextlib
import mmap
from collections.abc import Callable
from typing import Any, cast

import threadpoolctl

from distgpt.engine.compiled import Library, machine_code
from distgpt.engine.kernels import SCRATCH_FLOATS
from distgpt.engine.target import BITS, Target, this_machine
from distgpt.errors import DistgptError
from distgpt.model.activations import Batch, Capacity, Workspace, workspace_size, workspaces
from distgpt.model.initialization import fill_random
from distgpt.model.matrix import matrix
from distgpt.model.parameters import Shape
from distgpt.model.primitives import Arithmetic, matmul
from distgpt.system import linux

ITEM_BYTES = {"f": 4, "d": 8, "q": 8}
HUGE_PAGE = 2 << 20
MIN_REDUCED_PRECISION_WIDTH = (
    64  # In narrower models, rounding the factors costs more than the faster product saves.
)


class Engine:
    """`engine[function]` is that function of the model as this engine runs it. This one just runs it."""

    name = "python"

    def __getitem__[Kernel: Callable[..., Any]](self, kernel: Kernel) -> Kernel:
        return kernel

    def resolve_precision(self, asked: str, width: int) -> str:
        return "fp32"

    def describe(self, precision: str) -> str:
        return "python engine, fp32"

    def one_thread(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps libraries from starting threads of their own, while we keep every CPU busy ourselves."""
        return contextlib.nullcontext()

    def bits(self, precision: str) -> tuple[int, int]:
        """For the blocks' linear layers, and for the other products."""
        return 32, 32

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
    ) -> Callable[[int], Workspace]:
        """A function from a batch's rows to its workspace."""
        memory, scratch = allocate(workspace_size(shape, capacity), item, poisoned), allocate(SCRATCH_FLOATS)
        return workspaces(
            memory, shape, capacity, *(Arithmetic(bits, scratch) for bits in self.bits(precision))
        )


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

    def resolve_precision(self, asked: str, width: int) -> str:
        """What was asked for if this CPU has it, or else fp32. `auto` asks for the fastest safe one."""
        if asked == "auto":
            # Where a CPU has both, int8 has not been measured against bf16.
            asked = "fp32" if width < MIN_REDUCED_PRECISION_WIDTH else "bf16" if self.target.bf16 else "int8"
        if not self.passes_self_test("fp32"):
            raise DistgptError(f"The {self.target.fp32} product is wrong on this CPU. Use --engine python.")
        is_usable = asked != "fp32" and self.target.path(asked) and self.passes_self_test(asked)
        return asked if is_usable else "fp32"

    def passes_self_test(self, precision: str) -> bool:
        """Try one product, with whole tiles and broken ones, against the plain loop."""
        a, b, expected, result = (matrix(allocate(35 * 35), 35, 35) for _ in range(4))
        fill_random(a, 1, 0)
        fill_random(b, 2, 0)
        arithmetic = Arithmetic(BITS[precision], allocate(SCRATCH_FLOATS))
        matmul(expected, a, b, False, arithmetic)
        self[matmul](result, a, b, False, arithmetic)
        tolerance = 1e-6 if precision == "fp32" else 2e-3  # The results are about 0.06.
        return all(abs(x - y) < tolerance for x, y in zip(result.data, expected.data, strict=True))

    def describe(self, precision: str) -> str:
        return f"compiled engine, {precision} ({self.target.path(precision)})"

    def one_thread(self) -> contextlib.AbstractContextManager[Any]:
        if self.target.fp32 != "BLAS":
            return contextlib.nullcontext()
        return cast(contextlib.AbstractContextManager[Any], threadpoolctl.threadpool_limits(1, "blas"))

    def bits(self, precision: str) -> tuple[int, int]:
        return BITS[precision], 16 if precision != "fp32" and self.target.bf16 else 32


def load_engine(name: str, log: Callable[[str], None] = lambda _: None) -> Engine:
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
