"""The compiled `matmul`: one loop nest for every precision and CPU, around the micro-kernel.

The factors are cut into blocks that stay in the CPU's caches. Each block is packed once into a panel, and
then used by many tiles.
"""

from distgpt.engine.dialect import address, external
from distgpt.engine.matmul import amx, instructions
from distgpt.engine.matmul.one_row import one_row
from distgpt.engine.matmul.packing import (
    DEPTH_LANES,
    LEFT_ROWS,
    LEFT_SCALES,
    RIGHT,
    RIGHT_BYTES,
    Panel,
    pack_left,
    pack_right,
    packed_depth_of,
    right_panel,
    round_up,
    tile_columns,
)
from distgpt.engine.matmul.rounding import MAX_ROWS
from distgpt.engine.prepacking import find_prepacked
from distgpt.model.matrix import Floats, Matrix, row, slice_cols, slice_rows, transposed
from distgpt.model.primitives import Arithmetic

multiply_panels, configure_tiles = external(instructions.multiply_panels), external(amx.configure_tiles)

SMALL = 32 * 32 * 32  # multiplications below which rounding the factors costs more than it saves


def matmul(out: Matrix, a: Matrix, b: Matrix, accumulate: bool, arithmetic: Arithmetic) -> None:
    if a.rows == 1 and b.col_stride == 1:
        one_row(out, a, b, accumulate, arithmetic.scratch)
    else:
        prepacked = find_prepacked(arithmetic.prepacked, address(b.data), b)
        bits = arithmetic.bits if prepacked or a.rows * a.cols * b.cols >= SMALL else 32
        tiled(out, a, transposed(b), accumulate, bits, address(arithmetic.scratch), prepacked)


def tiled(
    out: Matrix, left: Matrix, right: Matrix, accumulate: bool, bits: int, scratch: int, prepacked: int
) -> None:
    """out = left right^T: here the columns of both factors run along the depth that is summed over."""
    configure_tiles(bits)
    # Tiles can read float32 where it lies. Packing it pays only if it is scattered and read many times.
    packs_left = bits < 32 or (left.col_stride != 1 and right.rows > 64)
    packs_right = bits < 32 or right.row_stride != 1 or left.rows > 32
    group = LEFT_ROWS // 3 if left.col_stride == 1 else LEFT_ROWS
    depth, span = right_block_size(right, bits)

    for k in range(0, left.cols, depth):
        packed_depth = packed_depth_of(min(depth, left.cols - k), bits)
        for j in range(0, right.rows, span):
            columns = slice_cols(slice_rows(right, j, span), k, depth)
            b = right_panel(prepacked or scratch + RIGHT, packed_depth, bits)
            if prepacked:
                prepacked += panel_bytes(b, columns)
            elif packs_right:
                pack_right(b, columns, packed_depth, bits, True, scratch)
            else:
                b = Panel(address(columns.data), 4 * tile_columns(), 4 * columns.col_stride)
            for i in range(0, left.rows, group):
                rows = slice_cols(slice_rows(left, i, group), k, depth)
                a = Panel(address(rows.data), 4 * rows.row_stride, 4 * rows.col_stride)
                if packs_left:
                    a = pack_left(rows, i, packed_depth, bits, scratch)
                multiply_panels(
                    bits, address(row(out, i)[j:]), 4 * out.row_stride, rows.rows, columns.rows,
                    a.start, a.stride, a.depth_stride, scratch + LEFT_SCALES,
                    b.start, b.stride, b.depth_stride, packed_depth, accumulate or k > 0,
                )  # fmt: skip


def prepack(out: Floats, room: int, b: Matrix, arithmetic: Arithmetic) -> int:
    right, bits, used = transposed(b), arithmetic.bits, 0
    depth, span = right_block_size(right, bits)
    for k in range(0, right.cols, depth):
        packed_depth = packed_depth_of(min(depth, right.cols - k), bits)
        for j in range(0, right.rows, span):
            columns = slice_cols(slice_rows(right, j, span), k, depth)
            panel = right_panel(address(out) + used, packed_depth, bits)
            used += panel_bytes(panel, columns)
            if used <= 4 * room:
                pack_right(panel, columns, packed_depth, bits, False, address(arithmetic.scratch))
    return used // 4


def right_block_size(right: Matrix, bits: int) -> tuple[int, int]:
    """Along the depth, and across it."""
    depth = even_blocks(right.cols, DEPTH_LANES * 32 // bits, 64)
    tiles = RIGHT_BYTES // right_panel(0, packed_depth_of(depth, bits), bits).stride
    return depth, even_blocks(right.rows, min(MAX_ROWS, tiles * tile_columns()), tile_columns())


def panel_bytes(panel: Panel, columns: Matrix) -> int:
    return round_up(columns.rows, tile_columns()) // tile_columns() * panel.stride


def even_blocks(total: int, most: int, unit: int) -> int:
    """A size for blocks of at most `most`, in whole `unit`s, so that the last block is not tiny."""
    blocks = 1 if total <= most else (total + most - 1) // most
    return round_up((total + blocks - 1) // blocks, unit)
