"""Builds the engine for a CPU that is not here, with its special instructions written out in plain ones.

The packing, the tiles and the loop nest are the real ones, so any machine with AVX-512 tests them all.
Each instruction follows its definition in Intel's manual.

    python tests/emulation.py emulated|real matmul|all TARGET... > OBJECT
"""

import os
import subprocess
import sys


def built(target, emulated=True, kernels="matmul"):
    command = [sys.executable, __file__, "emulated" if emulated else "real", kernels, *target]
    done = subprocess.run(command, env=os.environ | {"NUMBA_OPT": "0"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def emulate():
    from llvmlite import ir

    from distgpt.engine.matmul.vectors import BFLOATS, FLOATS, I8, I16, I64, INT32S, Code, Number

    def every(value):
        return INT32S([value] * 16)

    def to_bfloats(code, high, low):
        def rounded(floats):  # to nearest, ties to even
            bits = code.bitcast(floats, INT32S)
            odd = code.and_(code.lshr(bits, every(16)), every(1))
            bits = code.select(code.fcmp_unordered("uno", floats, floats), every(0x7FC00000), bits)
            top = code.lshr(code.add(code.add(bits, every(0x7FFF)), odd), every(16))
            return code.trunc(top, ir.VectorType(I16, 16))

        return code.bitcast(code.shuffle(rounded(low), rounded(high), range(32)), BFLOATS)

    def pair_products(code, sums, a, b):
        sums, a, b = code.bitcast(sums, FLOATS), code.bitcast(a, INT32S), code.bitcast(b, INT32S)
        for half in (lambda x: code.and_(x, every(-0x10000)), lambda x: code.shl(x, every(16))):
            factors = (code.bitcast(half(x), FLOATS) for x in (a, b))
            sums = code.instruction("llvm.fma.v16f32", FLOATS, *factors, sums)
        return sums

    def byte_products(code, sums, unsigned, signed):
        sums, unsigned, signed = (code.bitcast(x, INT32S) for x in (sums, unsigned, signed))
        for shift in (0, 8, 16, 24):
            a = code.lshr(code.shl(unsigned, every(shift)), every(24))
            sums = code.add(sums, code.mul(a, code.ashr(code.shl(signed, every(shift)), every(24))))
        return sums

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
            code.write(tile_row(code, tile, i), FLOATS(None))

    def tile_product(products):
        def multiply(code, out, left, right):
            with rows_of(code, out) as i, rows_of(code, right) as k:
                a, b = code.read_one(tile_row(code, left, i) + k * 4), code.read(tile_row(code, right, k))
                code.write(tile_row(code, out, i), products(code, code.read(tile_row(code, out, i)), a, b))

        return multiply

    plain = {
        "llvm.x86.avx512bf16.cvtne2ps2bf16.512": to_bfloats,
        "llvm.x86.avx512bf16.dpbf16ps.512": pair_products,
        "llvm.x86.avx512.vpdpbusd.512": byte_products,
        "llvm.x86.ldtilecfg": load_settings,
        "llvm.x86.tileloadd64": load_tile,
        "llvm.x86.tilestored64": store_tile,
        "llvm.x86.tilezero": zero_tile,
        "llvm.x86.tdpbf16ps": tile_product(pair_products),
        "llvm.x86.tdpbusd": tile_product(byte_products),
    }
    real = Code.instruction

    def instruction(code, name, result, *arguments):
        return plain[name](code, *arguments) if name in plain else real(code, name, result, *arguments)

    Code.instruction = instruction


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    from distgpt.engine.build import build
    from distgpt.engine.kernels import KERNELS
    from distgpt.engine.target import Target
    from distgpt.model.primitives import matmul

    how, kernels, *target = sys.argv[1:]
    if how == "emulated":
        emulate()
    sys.stdout.buffer.write(build(Target(*target), KERNELS if kernels == "all" else [matmul]))
