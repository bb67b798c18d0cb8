"""Choosing an engine and a precision, and running the model's functions with them."""

__lazy_modules__ = ["distgpt.engine.compiled", "threadpoolctl"]

import contextlib
import mmap
from collections.abc import Callable
from typing import Any, cast

import threadpoolctl

from distgpt import linux
from distgpt.engine.compiled import Library, machine_code
from distgpt.engine.interface import SCRATCH_FLOATS
from distgpt.engine.target import BITS, Target, this_machine
from distgpt.errors import DistgptError
from distgpt.model.attention import tabulate_turns
from distgpt.model.batch import Batch
from distgpt.model.matrix import matrix
from distgpt.model.parameters import Shape, draw
from distgpt.model.primitives import Arithmetic, matmul
from distgpt.model.workspace import Plan, Workspace, workspace_size

ITEM_BYTES = {"f": 4, "d": 8, "q": 8}
HUGE_PAGE = 2 << 20
NARROWEST_ROUNDED = 64  # In narrower models, rounding the factors costs more than the faster product saves.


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

    def workspace(self, shape: Shape, plan: Plan, precision: str = "fp32", item: str = "f") -> Workspace:
        turns = matrix(
            allocate(shape.context * shape.width // shape.heads, item),
            shape.context,
            shape.width // shape.heads,
        )
        if shape.rotary:
            tabulate_turns(turns)
        scratch = allocate(SCRATCH_FLOATS)
        linear, precise = (Arithmetic(bits, scratch) for bits in self.bits(precision))
        return Workspace(plan, allocate(workspace_size(shape, plan), item), turns, linear, precise)


class CompiledEngine(Engine):
    """Pickles as its machine code, so workers run exactly what the server checked."""

    name = "compiled"

    def __init__(self, target: Target, code: bytes) -> None:
        self.target, self._code = target, code
        self._library = Library(target, code)
        self._functions: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledEngine, (self.target, self._code)

    def __getitem__[Kernel: Callable[..., Any]](self, kernel: Kernel) -> Kernel:
        if kernel not in self._functions:
            self._functions[kernel] = self._library.function(kernel)
        return cast(Kernel, self._functions[kernel])

    def resolve_precision(self, asked: str, width: int) -> str:
        """What was asked for if this CPU has it, or else fp32. `auto` asks for the fastest safe one."""
        if asked == "auto":
            # Where a CPU has both, int8 has not been measured against bf16.
            asked = "fp32" if width < NARROWEST_ROUNDED else "bf16" if self.target.bf16 else "int8"
        if not self.multiplies_rightly("fp32"):
            raise DistgptError(f"The {self.target.fp32} product is wrong on this CPU. Use --engine python.")
        is_usable = asked != "fp32" and self.target.path(asked) and self.multiplies_rightly(asked)
        return asked if is_usable else "fp32"

    def multiplies_rightly(self, precision: str) -> bool:
        """Try one product, with whole tiles and broken ones, against the plain loop."""
        a, b, expected, result = (matrix(allocate(35 * 35), 35, 35) for _ in range(4))
        draw(a, 1, 0)
        draw(b, 2, 0)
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


def load_engine(name: str, tell: Callable[[str], None] = lambda _: None) -> Engine:
    if name == "python":
        return Engine()
    try:
        target = this_machine()
        return CompiledEngine(target, machine_code(target, tell))
    except ImportError as error:
        raise DistgptError(
            f"The compiled engine cannot start: {error}. --engine python needs no compiler."
        ) from None


def allocate(count: int, item: str = "f") -> Any:
    """A zeroed private buffer that starts on a page. Its memory is claimed only as it is written."""
    size = count * ITEM_BYTES[item]
    memory = (linux.huge_pages(size + HUGE_PAGE) if size >= HUGE_PAGE else None) or mmap.mmap(-1, size + 1)
    return memoryview(memory)[:size].cast(cast(Any, item))


def empty_batch(rows: int) -> Batch:
    return Batch(0, *(allocate(rows, "q") for _ in Batch._fields[1:]))
