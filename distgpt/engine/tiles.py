"""The innermost product: up to 32 x 32 results, from words as `packing.py` lays them out."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from llvmlite import ir

from distgpt.engine.packing import SCALES, SUMS, packed_precisions
from distgpt.engine.target import Target
from distgpt.engine.vectors import (
    BFLOATS,
    FLOAT,
    FLOATS,
    I8,
    I32,
    I64,
    LANES,
    VOID,
    WORDS,
    Code,
    Number,
    Value,
)

TILE = 32
BAND = 8  # rows whose sums fit in the vector registers together
SGEMM = "distgpt_sgemm"


class Tile(NamedTuple):
    """Addresses, and steps in bytes."""

    out: Number
    out_step: Number
    rows: Number
    cols: Number
    left: Number
    left_line_step: Number
    left_word_step: Number
    left_notes: Number
    right: Number
    right_word_step: Number
    right_notes: Number
    words: Number
    accumulate: Number


def multiply_tile(
    code: Code,
    target: Target,
    bits: Number,
    out: Number,
    out_step: Number,
    rows: Number,
    cols: Number,
    left: Number,
    left_line_step: Number,
    left_word_step: Number,
    left_notes: Number,
    right: Number,
    right_word_step: Number,
    right_notes: Number,
    words: Number,
    accumulate: Number,
) -> None:
    """out = left right, or with `accumulate` out += left right. Touches only `rows` x `cols` of it."""
    tile = Tile(
        out, out_step, rows, cols, left, left_line_step, left_word_step, left_notes,
        right, right_word_step, right_notes, words, accumulate,
    )  # fmt: skip
    for known_bits in packed_precisions(target):
        with code.if_then(bits.equals(known_bits)):
            amx = {16: target.bf16, 8: target.int8}.get(known_bits) == "AMX"
            (amx_tile if amx else vector_tile)(code, tile, known_bits)


def column_masks(code: Code, cols: Number) -> Iterator[list[Value]]:
    """Write the caller's loop body three times: for two whole vectors, for more than one, and for one."""
    for whole in code.either(cols > TILE - 1):
        if whole:
            yield [None, None]
        else:
            for two in code.either(cols > LANES):
                yield [None, code.first_lanes(cols - LANES)] if two else [code.first_lanes(cols)]


def multiply_add(code: Code, bits: int, sums: Value, left: Value, right: Value) -> Value:
    """Add to each lane's sum the products of its two words."""
    if bits == 32:
        return code.instruction("llvm.fma.v16f32", FLOATS, left, right, sums)
    if bits == 16:
        pairs = code.bitcast(left, BFLOATS), code.bitcast(right, BFLOATS)
        return code.instruction("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    return code.byte_products(sums, left, right)


def vector_tile(code: Code, tile: Tile, bits: int) -> None:
    for regular in code.either(
        code.and_(tile.cols > TILE - 1, (tile.rows // BAND * BAND - tile.rows).equals(0))
    ):
        for masks in [[None, None]] if regular else column_masks(code, tile.cols):
            with code.loop((tile.rows + (BAND - 1)) // BAND) as band:
                vector_band(code, tile, bits, band * BAND, masks, regular)


def vector_band(code: Code, tile: Tile, bits: int, first: Number, masks: list[Value], whole: bool) -> None:
    """BAND rows: each left word is spread over the lanes, and meets the words of 32 columns."""
    # Past the last row, compute that row again and drop the result.
    rows = [first + i if whole else (first + i).at_most(tile.rows - 1) for i in range(BAND)]
    sums = [[code.variable((WORDS if bits == 8 else FLOATS)(None)) for _ in masks] for _ in rows]
    for row in rows:
        for j in range(len(masks)):
            code.prefetch(tile.out + tile.out_step * row + 4 * LANES * j)
    with code.loop(tile.words) as word:
        right = tile.right + tile.right_word_step * word
        columns = [code.read(right + 4 * LANES * j, mask) for j, mask in enumerate(masks)]
        for row, cells in zip(rows, sums, strict=True):
            left = code.read_one(tile.left + tile.left_line_step * row + tile.left_word_step * word)
            for cell, column in zip(cells, columns, strict=True):
                code.store(multiply_add(code, bits, code.load(cell), left, column), cell)
    finish(code, tile, bits, first, [[code.load(cell) for cell in cells] for cells in sums], masks, whole)


def finish(
    code: Code,
    tile: Tile,
    bits: int,
    first: Number,
    sums: list[list[Value]],
    masks: list[Value],
    whole: bool = False,
) -> None:
    """Put the sums of rows from `first` on into the result. Integer sums are scaled back first."""
    notes = [tile.right_notes + 4 * LANES * j for j in range(len(masks))] if bits == 8 else []
    columns = [(code.bitcast(code.read(note + SUMS), WORDS), code.read(note + SCALES)) for note in notes]
    for adds in code.either(tile.accumulate > 0):
        for i, vectors in enumerate(sums):
            with nullcontext() if whole else code.if_then(tile.rows > first + i):
                for j, (value, mask) in enumerate(zip(vectors, masks, strict=True)):
                    address = tile.out + tile.out_step * (first + i) + 4 * LANES * j
                    if bits == 8:
                        excess, scales = columns[j]
                        value = code.sitofp(code.sub(code.bitcast(value, WORDS), excess), FLOATS)
                        row_scale = code.read_one(tile.left_notes + (first + i) * 4 + SCALES)
                        value = code.fmul(code.fmul(value, scales), row_scale, flags=["contract"])
                    if adds:
                        value = code.fadd(value, code.read(address, mask), flags=["contract"])
                    code.write(address, value, mask)


def amx_tile(code: Code, tile: Tile, bits: int) -> None:
    """Tile registers 0 to 3 hold the result's quarters, 4 and 5 the left's halves, 6 and 7 the right's."""

    def amx(name: str, *registers: int, at: Number | None = None, step: Number | None = None) -> None:
        memory = [at.pointer(), step.value] if at and step else []
        code.instruction(f"llvm.x86.{name}", VOID, *map(I8, registers), *memory)

    def move_quarters(name: str, start: Number, step: Number) -> None:
        for i in range(4):
            amx(name, i, at=start + step * (i // 2 * LANES) + i % 2 * 4 * LANES, step=step)

    # A whole tile of floats goes straight to the result. Others are finished from a copy on the stack.
    direct = code.and_(code.and_(tile.rows > TILE - 1, tile.cols > TILE - 1), ir.IntType(1)(bits == 16))
    for adds in code.either(code.and_(direct, tile.accumulate > 0)):
        if adds:
            move_quarters("tileloadd64", tile.out, tile.out_step)
        else:
            for i in range(4):
                amx("tilezero", i)

    multiply = "tdpbf16ps" if bits == 16 else "tdpbusd"
    with code.loop((tile.words + (LANES - 1)) // LANES) as square:
        left, right = tile.left + square * (4 * LANES), tile.right + tile.right_word_step * square * LANES
        for i in range(2):
            amx("tileloadd64", 4 + i, at=left + tile.left_line_step * (i * LANES), step=tile.left_line_step)
            for j in range(2):
                if i == 0:
                    amx("tileloadd64", 6 + j, at=right + 4 * LANES * j, step=tile.right_word_step)
                amx(multiply, 2 * i + j, 4 + i, 6 + j)

    for straight in code.either(direct):
        if straight:
            move_quarters("tilestored64", tile.out, tile.out_step)
            continue
        with code.goto_entry_block():
            copy = Number(code, code.ptrtoint(code.alloca(FLOATS, 2 * TILE), I64))
        move_quarters("tilestored64", copy, code.number(4 * TILE))
        for masks in column_masks(code, tile.cols):
            with code.loop((tile.rows + (BAND - 1)) // BAND) as band:
                starts = [copy + (band * BAND + i) * (4 * TILE) for i in range(BAND)]
                sums = [[code.read(start + 4 * LANES * j) for j in range(len(masks))] for start in starts]
                finish(code, tile, bits, band * BAND, sums, masks)


def configure_tiles(code: Code, target: Target) -> None:
    """Tell AMX that its eight registers have 16 rows of 64 bytes. Any other library may change that."""
    if "AMX" in (target.bf16, target.int8):
        palette, widths, heights = [1] + [0] * 15, [4 * LANES, 0] * 8 + [0] * 16, [LANES] * 8 + [0] * 8
        settings = ir.GlobalVariable(code.module, ir.ArrayType(I8, 64), "tile_settings")
        settings.initializer = ir.Constant(ir.ArrayType(I8, 64), palette + widths + heights)
        settings.global_constant, settings.linkage, settings.align = True, "internal", 64
        code.instruction("llvm.x86.ldtilecfg", VOID, code.bitcast(settings, I8.as_pointer()))


def blas_product(
    code: Code,
    target: Target,
    out: Number,
    out_step: Number,
    rows: Number,
    cols: Number,
    depth: Number,
    left: Number,
    left_step: Number,
    left_order: Number,
    right: Number,
    right_step: Number,
    right_order: Number,
    accumulate: Number,
) -> None:
    """The whole product by `sgemm`. Fortran reads columns where we keep rows, so the factors trade places."""
    if target.fp32 != "BLAS":
        return

    def by_reference(number: Number, kind: Value = I32) -> Value:
        return code.variable(code.trunc(number.value, kind))

    code.instruction(
        SGEMM, VOID, by_reference(right_order, I8), by_reference(left_order, I8),
        by_reference(cols), by_reference(rows), by_reference(depth), code.variable(FLOAT(1)),
        right.pointer(), by_reference(right_step), left.pointer(), by_reference(left_step),
        code.variable(code.sitofp(accumulate.value, FLOAT)), out.pointer(), by_reference(out_step),
    )  # fmt: skip
