"""Helpers for writing functions of 512-bit vectors in LLVM, where Numba cannot express them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

type Value = Any  # llvmlite has no annotations

LANES = 16
VOID, FLOAT = ir.VoidType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, INT32S = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
HALVES, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


BFLOATS = ir.VectorType(BFloat(), 2 * LANES)


class Number:
    """A 64-bit integer of the function being written: a count, a step in bytes, or an address."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    def _with(self, operation: Callable[..., Value], other: Number | int) -> Value:
        return operation(self.value, other.value if isinstance(other, Number) else I64(other))

    def __add__(self, other: Number | int) -> Number:
        return Number(self.code, self._with(self.code.add, other))

    def __sub__(self, other: Number | int) -> Number:
        return Number(self.code, self._with(self.code.sub, other))

    def __mul__(self, other: Number | int) -> Number:
        return Number(self.code, self._with(self.code.mul, other))

    def __floordiv__(self, other: int) -> Number:
        return Number(self.code, self._with(self.code.udiv, other))

    def __gt__(self, other: Number | int) -> Value:
        return self._with(lambda a, b: self.code.icmp_signed(">", a, b), other)

    def equals(self, other: int) -> Value:
        return self._with(lambda a, b: self.code.icmp_signed("==", a, b), other)

    def at_most(self, other: Number | int) -> Number:
        return Number(self.code, self._with(lambda a, b: self.code.select(self > other, b, a), other))

    def pointer(self, kind: Value = I8) -> Value:
        return self.code.inttoptr(self.value, kind.as_pointer())


class Code(ir.IRBuilder):
    """The body of a function being written."""

    def instruction(self, name: str, result: Value, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), arguments)

    def number(self, value: int) -> Number:
        return Number(self, I64(value))

    def variable(self, value: Value) -> Value:
        """A cell holding `value`, which LLVM will keep in a register."""
        cell = cgutils.alloca_once(self, value.type)
        self.store(value, cell)
        return cell

    @contextmanager
    def loop(self, count: Number) -> Iterator[Number]:
        with cgutils.for_range(self, count.value) as loop:
            yield Number(self, loop.index)

    def either(self, condition: Value) -> Iterator[bool]:
        """Write the body of `for truth in code.either(...)` twice, as the branches of an if."""
        with self.if_else(condition) as branches:
            for truth, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield truth

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        """The elements of `a` and then `b` at the places in `order`."""
        return self.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), list(order)))

    def broadcast(self, scalar: Value) -> Value:
        first = self.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0))
        return self.shuffle(first, first, [0] * LANES)

    def first_lanes(self, count: Number) -> Value:
        """A mask of `count` lanes: none if it is negative, all if it is large."""
        return self.icmp_signed("<", INT32S(list(range(LANES))), self.broadcast(self.trunc(count.value, I32)))

    def read(self, address: Number, mask: Value = None) -> Value:
        """Sixteen floats. Lanes outside the mask are zero, and their memory is not touched."""
        pointer = address.pointer(FLOATS)
        if mask is None:
            return self.load(pointer, align=4)
        return self.instruction("llvm.masked.load.v16f32.p0", FLOATS, pointer, I32(4), mask, FLOATS(None))

    def read_one(self, address: Number) -> Value:
        """One float, in every lane."""
        return self.broadcast(self.load(address.pointer(FLOAT), align=4))

    def write(self, address: Number, vector: Value, mask: Value = None) -> None:
        vector, pointer = self.bitcast(vector, FLOATS), address.pointer(FLOATS)
        if mask is None:
            self.store(vector, pointer, align=4)
        else:
            self.instruction("llvm.masked.store.v16f32.p0", VOID, vector, pointer, I32(4), mask)

    def prefetch(self, address: Number) -> None:
        """Start fetching a cache line that will be written."""
        self.instruction("llvm.prefetch.p0", VOID, address.pointer(), I32(1), I32(3), I32(1))

    def byte_products(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """VNNI: add to each 32-bit sum the four products of its lane's bytes."""
        factors = self.bitcast(unsigned, BYTES), self.bitcast(signed, BYTES)
        return self.instruction("llvm.x86.avx512.vpdpbusd.512", INT32S, self.bitcast(sums, INT32S), *factors)


def integer_parameters(writer: Callable[..., None]) -> int:
    """A writer takes the code and the target, and then its function's own arguments."""
    return len(inspect.signature(writer).parameters) - 2


def define(module: Value, writer: Callable[..., None], target: object) -> None:
    """Add to the module the function that `writer` writes, under the writer's name."""
    function = ir.Function(module, ir.FunctionType(VOID, [I64] * integer_parameters(writer)), writer.__name__)
    code = Code(function.append_basic_block())
    writer(code, target, *(Number(code, argument) for argument in function.args))
    code.ret_void()
