"""The micro-kernel for AMX, in bfloat16 and int8."""

from llvmlite import ir

from distgpt.engine.matmul.tile import REGISTER_ROWS, TILE, Tile, column_masks, finish
from distgpt.engine.matmul.vectors import FLOATS, I8, I64, LANES, VOID, Code, Number
from distgpt.engine.target import Target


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
            move_quarters("tileloadd64", tile.out, tile.out_stride)
        else:
            for i in range(4):
                amx("tilezero", i)

    multiply = "tdpbf16ps" if bits == 16 else "tdpbusd"
    with code.loop((tile.packed_depth + (LANES - 1)) // LANES) as square:
        left, right = tile.left + square * (4 * LANES), tile.right + tile.right_depth_stride * square * LANES
        for i in range(2):
            amx("tileloadd64", 4 + i, at=left + tile.left_row_stride * (i * LANES), step=tile.left_row_stride)
            for j in range(2):
                if i == 0:
                    amx("tileloadd64", 6 + j, at=right + 4 * LANES * j, step=tile.right_depth_stride)
                amx(multiply, 2 * i + j, 4 + i, 6 + j)

    for straight in code.either(direct):
        if straight:
            move_quarters("tilestored64", tile.out, tile.out_stride)
            continue
        with code.goto_entry_block():
            copy = Number(code, code.ptrtoint(code.alloca(FLOATS, 2 * TILE), I64))
        move_quarters("tilestored64", copy, code.number(4 * TILE))
        for masks in column_masks(code, tile.cols):
            with code.loop((tile.rows + (REGISTER_ROWS - 1)) // REGISTER_ROWS) as group:
                starts = [copy + (group * REGISTER_ROWS + i) * (4 * TILE) for i in range(REGISTER_ROWS)]
                sums = [[code.read(start + 4 * LANES * j) for j in range(len(masks))] for start in starts]
                finish(code, tile, bits, group * REGISTER_ROWS, sums, masks)


def configure_tiles(code: Code, target: Target) -> None:
    """Logger AMX that its eight registers have 16 rows of 64 bytes. Any other library may change that."""
    if "AMX" in (target.bf16, target.int8):
        palette, widths, heights = [1] + [0] * 15, [4 * LANES, 0] * 8 + [0] * 16, [LANES] * 8 + [0] * 8
        settings = ir.GlobalVariable(code.module, ir.ArrayType(I8, 64), "tile_settings")
        settings.initializer = ir.Constant(ir.ArrayType(I8, 64), palette + widths + heights)
        settings.global_constant, settings.linkage, settings.align = True, "internal", 64
        code.instruction("llvm.x86.ldtilecfg", VOID, code.bitcast(settings, I8.as_pointer()))
