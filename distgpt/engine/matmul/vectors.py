"""Helpers for writing functions of vectors in LLVM, where Numba cannot express them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

type Value = Any  # llvmlite has no annotations

VOID, FLOAT = ir.VoidType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class Number:
    """A 64-bit integer of the function being written: a count, a step in bytes, or an address."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    def _with(self, operation: Callable[..., Value], other: Number | int) -> Value:
        return operation(self.value, other.value if isinstance(other, Number) else I64(int(other)))

    def __add__(self, other: Number | int) -> Number:
        return Number(self.code, self._with(self.code.add, other))

    def __sub__(self, other: Number | int) -> Number:
        return Number(self.code, self._with(self.code.sub, other))

    def __mul__(self, other: Number | int) -> Number:
        return Number(self.code, self._with(self.code.mul, other))

    def __floordiv__(self, other: int) -> Number:
        return Number(self.code, self._with(self.code.udiv, other))

    def __mod__(self, other: int) -> Number:
        return Number(self.code, self._with(self.code.urem, other))

    def __gt__(self, other: Number | int) -> Value:
        return self._with(lambda a, b: self.code.icmp_signed(">", a, b), other)

    def equals(self, other: Number | int) -> Value:
        return self._with(lambda a, b: self.code.icmp_signed("==", a, b), other)

    def at_most(self, other: Number | int) -> Number:
        return Number(self.code, self._with(lambda a, b: self.code.select(self > other, b, a), other))

    def blocks_of(self, size: int) -> Number:
        """How many blocks hold so many items, the last perhaps in part."""
        return (self + (size - 1)) // size

    def pointer(self, kind: Value = I8) -> Value:
        return self.code.inttoptr(self.value, kind.as_pointer())


class Code(ir.IRBuilder):
    """The body of a function being written, whose vectors have so many `lanes` of 32 bits."""

    def __init__(self, block: Value, lanes: int = 1) -> None:
        super().__init__(block)
        self.lanes, self.vector_bytes = lanes, 4 * lanes
        self.floats, self.int32s = ir.VectorType(FLOAT, lanes), ir.VectorType(I32, lanes)
        self.int16s, self.int8s = ir.VectorType(I16, 2 * lanes), ir.VectorType(I8, 4 * lanes)

    def instruction(self, name: str, result: Value, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), arguments)

    def cast(self, kind: Value, *vectors: Value) -> list[Value]:
        return [self.bitcast(vector, kind) for vector in vectors]

    def number(self, value: int) -> Number:
        return Number(self, I64(value))

    def choose(self, condition: Value, if_true: Number, if_false: Number) -> Number:
        return Number(self, self.select(condition, if_true.value, if_false.value))

    def variable(self, value: Value) -> Value:
        """A cell holding `value`, which LLVM will keep in a register."""
        cell = cgutils.alloca_once(self, value.type)
        self.store(value, cell)
        return cell

    def stack_vectors(self, count: int) -> Number:
        """The address of so many vectors on the stack. As it is an integer, LLVM leaves them in memory."""
        with self.goto_entry_block():
            return Number(self, self.ptrtoint(self.alloca(self.floats, count), I64))

    def table(self, name: str, item: Value, values: Sequence[float]) -> Number:
        """The address of a constant array."""
        if name not in self.module.globals:
            array = ir.GlobalVariable(self.module, kind := ir.ArrayType(item, len(values)), name)
            array.initializer, array.global_constant, array.align = kind(list(values)), True, 64
        return Number(self, self.ptrtoint(self.module.globals[name], I64))

    @contextmanager
    def loop(self, stop: Number, start: Number | None = None, step: int = 1) -> Iterator[Number]:
        with cgutils.for_range_slice(self, start.value if start else I64(0), stop.value, I64(step)) as (i, _):
            yield Number(self, i)

    def either(self, condition: Value) -> Iterator[bool]:
        """Write the body of `for truth in code.either(...)` twice, as the branches of an if."""
        with self.if_else(condition) as branches:
            for truth, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield truth

    def each_vector(self, count: Number) -> Iterator[tuple[Number, Value]]:
        """Write a loop's body for each whole vector of `count` floats, and again for the masked rest."""
        whole = count - count % self.lanes
        with self.loop(whole, step=self.lanes) as first:
            yield first, None
        with self.if_then(count > whole):
            yield whole, self.first_lanes(count - whole)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        """The elements of `a` and then `b` at the places in `order`."""
        return self.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), list(order)))

    def broadcast(self, scalar: Value) -> Value:
        first = self.insert_element(ir.Constant(ir.VectorType(scalar.type, self.lanes), None), scalar, I32(0))
        return self.shuffle(first, first, [0] * self.lanes)

    def every(self, value: float) -> Value:
        """A constant vector: of floats, or of 32-bit integers."""
        return (self.floats if isinstance(value, float) else self.int32s)([value] * self.lanes)

    def first_lanes(self, count: Number) -> Value:
        """A mask of `count` lanes: none if it is negative, all if it is large."""
        limit = self.broadcast(self.trunc(count.value, I32))
        return self.icmp_signed("<", self.int32s(list(range(self.lanes))), limit)

    def read(self, address: Number, mask: Value = None) -> Value:
        """A vector of floats. Lanes outside the mask are zero, and their memory is not touched."""
        pointer = address.pointer(self.floats)
        if mask is None:
            return self.load(pointer, align=4)
        name = f"llvm.masked.load.v{self.lanes}f32.p0"
        return self.instruction(name, self.floats, pointer, I32(4), mask, self.floats(None))

    def read_one(self, address: Number) -> Value:
        """One float, in every lane."""
        return self.broadcast(self.load(address.pointer(FLOAT), align=4))

    def write(self, address: Number, vector: Value, mask: Value = None) -> None:
        vector, pointer = self.bitcast(vector, self.floats), address.pointer(self.floats)
        if mask is None:
            self.store(vector, pointer, align=4)
        else:
            self.instruction(f"llvm.masked.store.v{self.lanes}f32.p0", VOID, vector, pointer, I32(4), mask)

    def prefetch(self, address: Number) -> None:
        """Start fetching a cache line. The address need not be valid."""
        self.instruction("llvm.prefetch.p0", VOID, address.pointer(), I32(0), I32(3), I32(1))

    def multiply_add(self, sums: Value, left: Value, right: Value) -> Value:
        """Of floats: one FMA instruction, if the CPU has it."""
        floats = self.cast(self.floats, left, right, sums)
        return self.instruction(f"llvm.fmuladd.v{self.lanes}f32", self.floats, *floats)


def integer_parameters(writer: Callable[..., None]) -> int:
    """A writer takes the code and a path, and then its function's own arguments."""
    return len(inspect.signature(writer).parameters) - 2
