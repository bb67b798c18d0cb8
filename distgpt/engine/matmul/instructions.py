"""From the names in a `Target` to its paths, and from those to the functions that `blocking.py` calls."""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from distgpt.engine.matmul import amx, arm, panels, rounding, x86
from distgpt.engine.matmul.path import FMA, Path, Registers
from distgpt.engine.matmul.tile import Block, multiply_by_vectors
from distgpt.engine.matmul.vectors import I64, VOID, Code, Number, Value, integer_parameters
from distgpt.engine.target import Target

REGISTERS = {
    "AVX-512": Registers(lanes=16, rows=8),
    "AVX2": Registers(lanes=8, rows=6),
    "NEON": Registers(lanes=8, rows=6),
    "portable": Registers(lanes=4, rows=6),
}
BF16 = {"AMX": amx.BF16, "AVX512-BF16": x86.BF16}
INT8 = {
    "AMX": amx.INT8,
    "VNNI": x86.VNNI_INT8,
    "AVX-VNNI": x86.VNNI_INT8,
    "AVX2": x86.AVX2_INT8,
    "AVX-512": x86.AVX2_INT8,
    "SDOT": arm.SDOT,
}


def paths_of(target: Target) -> list[Path]:
    found = FMA, BF16.get(target.bf16), INT8.get(target.int8)
    return [path for path in found if path]


def multiply_panels(code: Code, path: Path, *block: Number) -> None:
    """out = left right, or with `accumulate` out += left right. Takes the fields of a `Block`."""
    if path.multiply_add:
        rows = next(registers.rows for registers in REGISTERS.values() if registers.lanes == code.lanes)
        multiply_by_vectors(code, path, Block(*block), rows)
    else:
        amx.multiply_by_amx(code, path, Block(*block))


type Writer = Callable[..., None]

# Each writes a function of integers, whose first is the `bits` that select the path.
WRITERS: dict[Writer, int] = {
    writer: 1 + integer_parameters(writer)
    for writer in (
        rounding.round_rows,
        rounding.round_columns,
        panels.transpose,
        panels.complete_right_panel,
        amx.configure_tiles,
    )
} | {multiply_panels: 1 + len(Block._fields)}


def define_functions(module: Value, target: Target) -> None:
    """Add to the module what each writer writes, under the writer's name."""
    for writer, parameters in WRITERS.items():
        function = ir.Function(module, ir.FunctionType(VOID, [I64] * parameters), writer.__name__)
        function.attributes.add("noinline")
        code = Code(function.append_basic_block(), REGISTERS[target.fp32].lanes)
        bits, *arguments = (Number(code, argument) for argument in function.args)
        for path in [FMA] if writer is panels.transpose else paths_of(target):
            with code.if_then(bits.equals(path.bits)):
                writer(code, path, *arguments)
        code.ret_void()


class Layout(NamedTuple):
    """What the loop nest needs to know of a target."""

    lanes: int
    is_amx: bool  # for 16 and 8 bits
    narrow_steps: int  # of the 8-bit path


def layout_of(target: Target) -> Layout:
    lowest = paths_of(target)[-1]
    return Layout(REGISTERS[target.fp32].lanes, not lowest.multiply_add, lowest.narrow_steps)
