"""The paths of AVX-512, AVX-VNNI and AVX2. Each instruction is written once, for both vector widths."""

from llvmlite import ir

from distgpt.engine.matmul.path import Path
from distgpt.engine.matmul.vectors import Code, Value


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def vdpbf16ps(code: Code, sums: Value, left: Value, right: Value) -> Value:
    pairs = code.cast(ir.VectorType(BFloat(), 2 * code.lanes), left, right)
    return code.instruction(
        "llvm.x86.avx512bf16.dpbf16ps.512", code.floats, code.bitcast(sums, code.floats), *pairs
    )


def vpdpbusd(code: Code, sums: Value, left: Value, right: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * code.lanes}"
    return code.instruction(
        name, code.int32s, code.bitcast(sums, code.int32s), *code.cast(code.int8s, left, right)
    )


def vpmaddubsw(code: Code, sums: Value, left: Value, right: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.ub.sw" if code.lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    products = code.instruction(name, code.int16s, *code.cast(code.int8s, left, right))
    return in_register(code, code.add(code.bitcast(sums, code.int16s), products))


def in_register(code: Code, vector: Value) -> Value:
    """The same vector, out of an empty instruction. LLVM would reorder the sums, and run out of registers."""
    kind = ir.FunctionType(vector.type, [vector.type])
    return code.asm(kind, "", "=v,0", [vector], side_effect=True)


def widen(code: Code, sums: Value, narrow_sums: Value) -> Value:
    """Add to each 32-bit sum the two 16-bit ones of its lane."""
    name = "llvm.x86.avx2.pmadd.wd" if code.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
    pairs = code.instruction(name, code.int32s, *code.cast(code.int16s, narrow_sums, code.every(0x00010001)))
    return code.add(code.bitcast(sums, code.int32s), pairs)


BF16 = Path(16, vdpbf16ps)

VNNI_INT8 = Path(8, vpdpbusd, levels=127, zero_point=128)
# Eight products of 7-bit numbers fit in 16 bits. So the sums need widening only after four steps, which
# makes this half again as fast as 8-bit factors would be.
AVX2_INT8 = Path(8, vpmaddubsw, levels=63, zero_point=64, narrow_steps=4)
