"""The compiled `matmul`: one loop nest for every precision, around the micro-kernel.

The factors are cut into blocks that stay in the CPU's caches. Each block is packed once into a panel (see
`packing.py`), and then used by many tiles.
"""

from typing import NamedTuple

from distgpt.engine.dialect import address, bits_of, external, from_bits
from distgpt.engine.matmul import amx, blas, microkernel, packing
from distgpt.engine.matmul.packing import MAX_PANEL_ROWS
from distgpt.engine.matmul.tile import TILE
from distgpt.engine.matmul.vectors import LANES
from distgpt.model.matrix import Floats, Matrix, row, slice_cols, slice_rows, transposed
from distgpt.model.primitives import Arithmetic, real

pack_square = external(packing.pack_square)
multiply_tile = external(microkernel.multiply_tile)
configure_tiles = external(amx.configure_tiles)
blas_product = external(blas.blas_product)

DEPTH_LANES = 256
RIGHT_LANES = 128 * 1024  # in a block of the right factor: half of a second-level cache
STRIP = 128  # panel rows that are packed together when they lie side by side
SMALL = 32 * 32 * 32  # multiplications below which rounding the factors costs more than it saves

# Places in the scratch buffer, in floats.
LEFT_QUANTIZATION, RIGHT_QUANTIZATION, LEFT = 0, 3 * MAX_PANEL_ROWS, 6 * MAX_PANEL_ROWS
RIGHT = LEFT + STRIP * DEPTH_LANES
SCRATCH_NEEDED = RIGHT + RIGHT_LANES

USES_BLAS = False  # `build` sets this for its target before Numba reads it.


class Panel(NamedTuple):
    """Where a block is, packed or not. Strides are in bytes."""

    start: int
    tile_stride: int  # from one tile's rows to the next's
    row_stride: int
    depth_stride: int


def matmul(out: Matrix, a: Matrix, b: Matrix, accumulate: bool, arithmetic: Arithmetic) -> None:
    bits = arithmetic.bits if a.rows * a.cols * b.cols >= SMALL else 32
    if a.rows == 1 and b.col_stride == 1:
        one_row(out, a, b, accumulate)
    elif bits == 32 and USES_BLAS:
        blas_product(
            address(out.data), out.row_stride, a.rows, b.cols, a.cols,
            address(a.data), leading_dimension(a), order(a),
            address(b.data), leading_dimension(b), order(b), accumulate,
        )  # fmt: skip
    else:
        tiled(out, a, transposed(b), accumulate, bits, arithmetic.scratch)


def order(m: Matrix) -> int:
    return ord("N") if m.col_stride == 1 and m.row_stride >= m.cols else ord("T")


def leading_dimension(m: Matrix) -> int:
    return m.row_stride if order(m) == ord("N") else m.col_stride


def one_row(out: Matrix, a: Matrix, b: Matrix, accumulate: bool) -> None:
    """Decoding one sequence uses each weight once, so the best order is the one in memory."""
    for k in range(b.rows):
        factor, values = a.data[k * a.col_stride], row(b, k)
        for j in range(b.cols):
            out.data[j] = factor * values[j] + (out.data[j] if accumulate or k else real(0))


def tiled(out: Matrix, left: Matrix, right: Matrix, accumulate: bool, bits: int, scratch: Floats) -> None:
    """out = left right^T: here the columns of both factors run along the depth that is summed over."""
    if bits < 32:
        configure_tiles()
    per_lane = 32 // bits
    # Tiles can read float32 where it lies. Packing it pays only if it is scattered and read many times.
    packs_left = bits < 32 or (left.col_stride != 1 and right.rows > 2 * TILE)
    packs_right = bits < 32 or right.row_stride != 1 or left.rows > 4 * TILE
    group = TILE if left.col_stride == 1 else STRIP
    depth = even_blocks(left.cols, DEPTH_LANES * per_lane, LANES * per_lane)
    span = even_blocks(right.rows, min(MAX_PANEL_ROWS, RIGHT_LANES * per_lane // depth // TILE * TILE), TILE)
    left_quantization, right_quantization = scratch[LEFT_QUANTIZATION:], scratch[RIGHT_QUANTIZATION:]

    for k in range(0, left.cols, depth):
        packed_depth = (min(depth, left.cols - k) + per_lane - 1) // per_lane
        for j in range(0, right.rows, span):
            columns = slice_cols(slice_rows(right, j, span), k, depth)
            b = (
                pack(scratch[RIGHT:], right_quantization, columns, bits, False)
                if packs_right
                else in_place(columns)
            )
            for i in range(0, left.rows, group):
                rows = slice_cols(slice_rows(left, i, group), k, depth)
                a = (
                    pack(scratch[LEFT:], left_quantization, rows, bits, True)
                    if packs_left
                    else in_place(rows)
                )
                for r in range(0, rows.rows, TILE):
                    for c in range(0, columns.rows, TILE):
                        multiply_tile(
                            bits, address(row(out, i + r)[j + c :]), 4 * out.row_stride,
                            min(TILE, rows.rows - r), min(TILE, columns.rows - c),
                            a.start + r // TILE * a.tile_stride, a.row_stride, a.depth_stride,
                            address(left_quantization[r:]),
                            b.start + c // TILE * b.tile_stride, b.depth_stride,
                            address(right_quantization[c:]),
                            packed_depth, accumulate or k > 0,
                        )  # fmt: skip


def even_blocks(total: int, most: int, unit: int) -> int:
    """A size for blocks of at most `most`, in whole `unit`s, so that the last block is not tiny."""
    blocks = 1 if total <= most else (total + most - 1) // most
    return ((total + blocks - 1) // blocks + unit - 1) & -unit


def in_place(panel: Matrix) -> Panel:
    return Panel(address(panel.data), 4 * TILE * panel.row_stride, 4 * panel.row_stride, 4 * panel.col_stride)


def pack(out: Floats, quantization: Floats, panel: Matrix, bits: int, is_left: bool) -> Panel:
    """Overwrite `out` with the packed panel, reading it in the order in which it lies in memory."""
    per_lane = 32 // bits
    row_bytes = 4 * ((panel.cols + LANES * per_lane - 1) & -(LANES * per_lane)) // per_lane
    row_stride, depth_stride = (row_bytes, 4) if is_left else (4, 4 * TILE)
    packed = Panel(address(out), TILE * row_bytes, row_stride, depth_stride)
    along_depth = panel.col_stride == 1
    strip = LANES if along_depth else STRIP
    for first in range(0, panel.rows, strip):
        if bits == 8:
            compute_scales(quantization[first:], slice_rows(panel, first, strip))
        for packed_k in range(0, row_bytes // 4, LANES):
            k = packed_k * per_lane
            for i in range(first, min(first + strip, panel.rows), LANES):
                pack_square(
                    bits, is_left, along_depth,
                    packed.start + i // TILE * packed.tile_stride + i % TILE * row_stride
                    + packed_k * depth_stride,
                    row_stride if is_left else depth_stride,
                    address(panel.data[i * panel.row_stride + k * panel.col_stride :]),
                    4 * (panel.row_stride if along_depth else panel.col_stride),
                    panel.rows - i, panel.cols - k, address(quantization[i:]),
                )  # fmt: skip
    return packed


def compute_scales(quantization: Floats, panel: Matrix) -> None:
    """Overwrite each row's quantization, so that its largest magnitude rounds to 127."""
    if panel.col_stride == 1:
        for i in range(panel.rows):
            values, top = row(panel, i), real(1e-30)
            for k in range(panel.cols):
                top = max_magnitude(top, values[k])
            quantization[i] = top
    else:
        for i in range(panel.rows):
            quantization[i] = real(1e-30)
        for k in range(panel.cols):
            values = row(transposed(panel), k)
            for i in range(panel.rows):
                quantization[i] = max_magnitude(quantization[i], values[i])
    for i in range(panel.rows):
        top = quantization[i]
        quantization[i], quantization[MAX_PANEL_ROWS + i], quantization[2 * MAX_PANEL_ROWS + i] = (
            real(127) / top,
            top / real(127),
            real(0),
        )


def max_magnitude(top: float, x: float) -> float:
    """max(top, |x|). Compared as integers NaN is the largest, so it reaches the scale and is not lost."""
    return from_bits(max(bits_of(top), bits_of(abs(x))))
