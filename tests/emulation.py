"""Builds the engine for a CPU that is not here, with its special instructions written out in plain ones.

The packing, the tiles and the loop nest are the real ones, so any machine tests them all.
Each instruction follows its definition in Intel's or Arm's manual.

    python tests/emulation.py emulated|real matmul|all TARGET... > OBJECT
"""

import os
import subprocess
import sys


def built(target, emulated=True, kernels="matmul"):
    command = [sys.executable, __file__, "emulated" if emulated else "real", kernels, *target]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def emulate():
    from llvmlite import ir

    from distgpt.engine.matmul.vectors import I8, I16, I32, I64, Code, Number

    def pair_products(code, sums, a, b):
        sums, (a, b) = code.bitcast(sums, code.floats), code.cast(code.int32s, a, b)
        for half in (lambda x: code.and_(x, code.every(-0x10000)), lambda x: code.shl(x, code.every(16))):
            sums = code.multiply_add(sums, half(a), half(b))
        return sums

    def byte_products(left_is_signed):
        def products(code, sums, left, right):
            kind = ir.VectorType(I32, sums.type.count)
            sums, left, right = code.cast(kind, sums, left, right)
            for shift in (0, 8, 16, 24):
                up, down = kind([shift] * kind.count), kind([24] * kind.count)
                a = (code.ashr if left_is_signed else code.lshr)(code.shl(left, up), down)
                sums = code.add(sums, code.mul(a, code.ashr(code.shl(right, up), down)))
            return sums

        return products

    def state(code):
        """64 bytes of settings, then eight tiles. Until the settings are loaded, tiles have no rows."""
        if "amx" not in code.module.globals:
            kind = ir.ArrayType(I8, 64 + 8 * 1024)
            ir.GlobalVariable(code.module, kind, "amx").initializer = kind(None)
        return Number(code, code.ptrtoint(code.module.globals["amx"], I64))

    def tile_row(code, tile, i):
        return state(code) + i * 64 + (64 + 1024 * tile.constant)

    def rows_of(code, tile):
        def setting(offset, kind):
            return Number(code, code.zext(code.load((state(code) + offset).pointer(kind), align=1), I64))

        usable = code.and_(setting(0, I8).equals(1), setting(16 + 2 * tile.constant, I16).equals(64))
        return code.loop(Number(code, code.select(usable, setting(48 + tile.constant, I8).value, I64(0))))

    def in_memory(code, start, step, i):
        return Number(code, code.ptrtoint(start, I64)) + Number(code, step) * i

    def load_settings(code, start):
        code.write(state(code), code.read(Number(code, code.ptrtoint(start, I64))))

    def load_tile(code, tile, start, step):
        with rows_of(code, tile) as i:
            code.write(tile_row(code, tile, i), code.read(in_memory(code, start, step, i)))

    def store_tile(code, tile, start, step):
        with rows_of(code, tile) as i:
            code.write(in_memory(code, start, step, i), code.read(tile_row(code, tile, i)))

    def zero_tile(code, tile):
        with rows_of(code, tile) as i:
            code.write(tile_row(code, tile, i), code.floats(None))

    def tile_product(products):
        def multiply(code, out, left, right):
            with rows_of(code, out) as i, rows_of(code, right) as k:
                a, b = code.read_one(tile_row(code, left, i) + k * 4), code.read(tile_row(code, right, k))
                code.write(tile_row(code, out, i), products(code, code.read(tile_row(code, out, i)), a, b))

        return multiply

    plain = {
        "llvm.x86.avx512bf16.dpbf16ps.512": pair_products,
        "llvm.x86.avx512.vpdpbusd.512": byte_products(left_is_signed=False),
        "llvm.x86.avx512.vpdpbusd.256": byte_products(left_is_signed=False),
        "llvm.aarch64.neon.sdot.v4i32.v16i8": byte_products(left_is_signed=True),
        "llvm.x86.ldtilecfg": load_settings,
        "llvm.x86.tileloadd64": load_tile,
        "llvm.x86.tilestored64": store_tile,
        "llvm.x86.tilezero": zero_tile,
        "llvm.x86.tdpbf16ps": tile_product(pair_products),
        "llvm.x86.tdpbssd": tile_product(byte_products(left_is_signed=True)),
    }
    real = Code.instruction

    def instruction(code, name, result, *arguments):
        return plain[name](code, *arguments) if name in plain else real(code, name, result, *arguments)

    Code.instruction = instruction


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    from distgpt.engine.build import build
    from distgpt.engine.kernels import KERNELS
    from distgpt.engine.prepacking import prepack
    from distgpt.engine.target import Target
    from distgpt.model.primitives import matmul

    how, kernels, *target = sys.argv[1:]
    if how == "emulated":
        emulate()
    sys.stdout.buffer.write(build(Target(*target), KERNELS if kernels == "all" else [matmul, prepack]))
