"""The int8 path of Arm's dot-product extension. Two 128-bit registers serve as one vector of eight lanes."""

from llvmlite import ir

from distgpt.engine.matmul.path import Path
from distgpt.engine.matmul.vectors import I8, I32, Code, Value

SUMS, BYTES = ir.VectorType(I32, 4), ir.VectorType(I8, 16)


def sdot(code: Code, sums: Value, left: Value, right: Value) -> Value:
    vectors, halves = code.cast(code.int32s, sums, left, right), []
    for lanes in (range(4), range(4, 8)):
        total, *factors = (code.shuffle(vector, vector, lanes) for vector in vectors)
        halves.append(
            code.instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", SUMS, total, *code.cast(BYTES, *factors))
        )
    return code.shuffle(halves[0], halves[1], range(8))


SDOT = Path(8, sdot, levels=127)
