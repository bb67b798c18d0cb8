"""The paths of AMX, whose tile registers multiply 16 x 16 lanes in one instruction."""

from llvmlite import ir

from distgpt.engine.matmul.path import Path
from distgpt.engine.matmul.tile import Block, column_tiles, finish
from distgpt.engine.matmul.vectors import I8, VOID, Code, Number

BF16 = Path(16, None)
INT8 = Path(8, None, levels=127)

SIDE = 16  # of a tile register, in rows and in lanes
ROW_BYTES = 4 * SIDE


def multiply_by_amx(code: Code, path: Path, block: Block) -> None:
    with code.loop(block.rows, step=2 * SIDE) as first:
        for column, masks in column_tiles(code, block.cols):
            multiply_tile(code, path, block, first, column, masks)


def multiply_tile(
    code: Code, path: Path, block: Block, first: Number, column: Number, masks: list[object]
) -> None:
    """32 x 32 results. Registers 0 to 3 hold their quarters, 4 and 5 the left lanes, 6 and 7 the right."""

    def amx(name: str, *registers: int, at: Number | None = None, step: Number | None = None) -> None:
        memory = [at.pointer(), step.value] if at and step else []
        code.instruction(f"llvm.x86.{name}", VOID, *map(I8, registers), *memory)

    def move_quarters(name: str, start: Number, step: Number) -> None:
        for i in range(4):
            amx(name, i, at=start + step * (i // 2 * SIDE) + i % 2 * ROW_BYTES, step=step)

    # A whole tile of floats goes straight to the result. Others are finished from a copy on the stack.
    could_be_direct = ir.IntType(1)(not path.levels and masks == [None, None])
    direct = code.and_(block.rows - first > 2 * SIDE - 1, could_be_direct)
    out = block.out + block.out_stride * first + column * 4
    for adds in code.either(code.and_(direct, block.accumulate > 0)):
        if adds:
            move_quarters("tileloadd64", out, block.out_stride)
        else:
            for i in range(4):
                amx("tilezero", i)

    with code.loop(block.packed_depth, step=SIDE) as k:
        right = block.right_tile(code, column) + block.right_depth_stride * k
        for i in range(2):
            left = block.left + block.left_row_stride * (first + i * SIDE) + k * 4
            amx("tileloadd64", 4 + i, at=left, step=block.left_row_stride)
            for j in range(2):
                if i == 0:
                    amx("tileloadd64", 6 + j, at=right + ROW_BYTES * j, step=block.right_depth_stride)
                amx("tdpbssd" if path.levels else "tdpbf16ps", 2 * i + j, 4 + i, 6 + j)

    for straight in code.either(direct):
        if straight:
            move_quarters("tilestored64", out, block.out_stride)
            continue
        copy = code.stack_vectors(4 * SIDE)
        move_quarters("tilestored64", copy, code.number(2 * ROW_BYTES))
        with code.loop((block.rows - first).at_most(2 * SIDE)) as row:
            sums = [code.read(copy + (row * 2 + j) * ROW_BYTES) for j in range(len(masks))]
            finish(code, path, block, [first + row], column, [sums], masks, whole=True)


def configure_tiles(code: Code, path: Path) -> None:
    """Tell AMX that its eight registers have 16 rows of 64 bytes. Any other library may change that."""
    if not path.multiply_add:
        palette, widths, heights = [1] + [0] * 15, [ROW_BYTES, 0] * 8 + [0] * 16, [SIDE] * 8 + [0] * 8
        code.instruction(
            "llvm.x86.ldtilecfg", VOID, code.table("tiles", I8, palette + widths + heights).pointer()
        )
