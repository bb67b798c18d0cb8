"""Packing a block of a factor into a panel. This is compiled Python, which calls the vector code."""

from typing import NamedTuple

from distgpt.engine.dialect import address, external
from distgpt.engine.matmul import panels, rounding
from distgpt.engine.matmul.instructions import Layout
from distgpt.engine.matmul.rounding import MAX_ROWS
from distgpt.model.matrix import Matrix

round_rows, round_columns = external(rounding.round_rows), external(rounding.round_columns)
transpose, complete_right_panel = external(panels.transpose), external(panels.complete_right_panel)

LAYOUT = Layout(0, False, 0)  # `build` sets this for its target before Numba reads it.

# The largest blocks.
DEPTH_LANES = 256
LEFT_ROWS = 3 * 96  # 96 rows are whole tiles on every CPU.
RIGHT_BYTES = 384 * 1024  # so that it stays in the second-level cache

# Places in the scratch buffer, in bytes.
MAILBOX_BYTES = 256  # for `one_row.py`
LEFT_SCALES, RIGHT_SCALES, UNTRANSPOSED = (MAILBOX_BYTES + 4 * MAX_ROWS * i for i in range(3))
LEFT = UNTRANSPOSED + 4 * 16 * (DEPTH_LANES + 16)
RIGHT = LEFT + 4 * (LEFT_ROWS + 16) * (DEPTH_LANES + 16)
SCRATCH_BYTES = RIGHT + RIGHT_BYTES


class Panel(NamedTuple):
    """Where a block is, packed or not. Strides are in bytes."""

    start: int
    stride: int  # from one row to the next in a left panel, and from one tile to the next in a right one
    depth_stride: int


def tile_columns() -> int:
    return 2 * LAYOUT.lanes


def right_panel(start: int, packed_depth: int, bits: int) -> Panel:
    runs = packed_depth // max(1, LAYOUT.narrow_steps) if LAYOUT.narrow_steps and bits == 8 else 1
    pairs = round_up(packed_depth, LAYOUT.lanes) + 1 + runs
    return Panel(start, 4 * tile_columns() * pairs, 4 * tile_columns())


def round_up(count: int, power_of_two: int) -> int:
    return (count + power_of_two - 1) & -power_of_two


def packed_depth_of(depth: int, bits: int) -> int:
    """In lanes. Zeros fill it up to what the path's instructions take at a time."""
    unit = LAYOUT.lanes if LAYOUT.is_amx and bits < 32 else max(1, LAYOUT.narrow_steps * (bits == 8))
    return round_up((depth * bits + 31) >> 5, unit)


def odd_cache_lines(lanes: int) -> int:
    """A stride in bytes for so many lanes, with which rows do not compete for a few cache sets."""
    return 4 * round_up(lanes, 16) | 64


def pack_left(block: Matrix, first: int, packed_depth: int, bits: int, scratch: int) -> Panel:
    """The panel lies as its source does, as the tiles read it lane by lane. Only AMX needs it by rows."""
    out, scales, lanes = scratch + LEFT, scratch + LEFT_SCALES, LAYOUT.lanes
    source, row_stride = address(block.data), odd_cache_lines(packed_depth)
    if block.col_stride == 1:
        round_rows(
            bits, True, True, out, row_stride, scales, source, 4 * block.row_stride, first,
            block.rows, block.cols, packed_depth,
        )  # fmt: skip
    elif LAYOUT.is_amx and bits < 32:
        for i in range(0, block.rows, lanes):
            round_columns(
                bits, True, True, scratch + UNTRANSPOSED, 4 * lanes, 0, scales + 4 * i, source + 4 * i,
                4 * block.col_stride, min(lanes, block.rows - i), block.cols, packed_depth,
            )  # fmt: skip
            transpose(
                32, out + i * row_stride, row_stride, 4 * lanes, scratch + UNTRANSPOSED, 4 * lanes,
                4 * lanes * lanes, packed_depth // lanes,
            )  # fmt: skip
    else:
        depth_stride = odd_cache_lines(block.rows)
        round_columns(
            bits, True, True, out, depth_stride, 8 * lanes, scales, source, 4 * block.col_stride, block.rows,
            block.cols, packed_depth,
        )  # fmt: skip
        return Panel(out, 4, depth_stride)
    return Panel(out, row_stride, 4)


def pack_right(
    panel: Panel, block: Matrix, packed_depth: int, bits: int, stochastic: bool, scratch: int
) -> None:
    out, scales, lanes, source = panel.start, scratch + RIGHT_SCALES, LAYOUT.lanes, address(block.data)
    if block.row_stride == 1:
        round_columns(
            bits, False, stochastic, out, panel.depth_stride, panel.stride, scales, source,
            4 * block.col_stride, block.rows, block.cols, packed_depth,
        )  # fmt: skip
    else:
        row_stride = odd_cache_lines(packed_depth)
        for i in range(0, block.rows, lanes):
            round_rows(
                bits, False, stochastic, scratch + UNTRANSPOSED, row_stride, scales + 4 * i,
                source + 4 * i * block.row_stride, 4 * block.row_stride, i, min(lanes, block.rows - i),
                block.cols, packed_depth,
            )  # fmt: skip
            transpose(
                32, out + i // (2 * lanes) * panel.stride + 4 * (i & lanes), panel.depth_stride,
                lanes * panel.depth_stride, scratch + UNTRANSPOSED, row_stride, 4 * lanes,
                (packed_depth + lanes - 1) // lanes,
            )  # fmt: skip
    complete_right_panel(bits, out, panel.stride, scales, block.rows, packed_depth)
