"""The micro-kernel. A tile is a few rows of two vectors of the result, whose sums stay in registers."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

from distgpt.engine.matmul.panels import first_sums_of, scales_of
from distgpt.engine.matmul.path import Path
from distgpt.engine.matmul.vectors import Code, Number, Value
from distgpt.engine.matmul.x86 import widen

LAST_ROWS = 2  # The rows that fill no whole tile go so many at a time.


class Block(NamedTuple):
    """A block of the result, and the panels that it is the product of. Addresses, and strides in bytes."""

    out: Number
    out_stride: Number
    rows: Number
    cols: Number
    left: Number
    left_row_stride: Number
    left_depth_stride: Number
    left_scales: Number
    right: Number
    right_tile_stride: Number
    right_depth_stride: Number
    packed_depth: Number
    accumulate: Number

    def right_tile(self, code: Code, column: Number) -> Number:
        return self.right + self.right_tile_stride * (column // (2 * code.lanes))


def multiply_by_vectors(code: Code, path: Path, block: Block, tile_rows: int) -> None:
    whole = block.rows - block.rows % tile_rows
    with code.loop(whole, step=tile_rows) as first:
        for column, masks in column_tiles(code, block.cols):
            multiply_tile(code, path, block, [first + i for i in range(tile_rows)], column, masks, True)
    with code.loop(block.rows, whole, LAST_ROWS) as first:
        for column, masks in column_tiles(code, block.cols):
            multiply_tile(code, path, block, [first + i for i in range(LAST_ROWS)], column, masks, False)


def column_tiles(code: Code, cols: Number) -> Iterator[tuple[Number, list[Value]]]:
    """Write a loop's body for each tile of two whole vectors, and for a last one with less. Gives masks."""
    whole = cols - cols % (2 * code.lanes)
    with code.loop(whole, step=2 * code.lanes) as column:
        yield column, [None, None]
    with code.if_then(cols > whole):
        for two in code.either(cols - whole > code.lanes):
            mask = code.first_lanes(cols - whole - code.lanes * two)
            yield whole, [None, mask] if two else [mask]


def multiply_tile(
    code: Code, path: Path, block: Block, rows: list[Number], column: Number, masks: list[Value], whole: bool
) -> None:
    """Each step broadcasts one lane of each left row, and multiplies it with a lane of every column."""
    right, offsets = block.right_tile(code, column), [j * code.vector_bytes for j in range(len(masks))]
    # Past the last row, compute that row again and drop the result.
    lefts = [block.left + block.left_row_stride * (i if whole else i.at_most(block.rows - 1)) for i in rows]
    for row in rows:
        for offset in range(0, 2 * code.vector_bytes, 64):  # the next tile's results
            code.prefetch(block.out + block.out_stride * row + (column + 2 * code.lanes) * 4 + offset)

    def first_sums(run: Number, kind: Value) -> list[list[Value]]:
        address = first_sums_of(code, right, block.packed_depth, run)
        firsts = [code.read(address + j) if path.zero_point else code.floats(None) for j in offsets]
        return [code.cast(kind, *firsts) for _ in rows]

    def step(sums: list[list[Value]], k: Number) -> list[list[Value]]:
        assert path.multiply_add
        if path.bits == 32:  # It may be read where it lies, with nothing after its last column.
            start = right + block.right_depth_stride * k
            columns = [code.read(start + j, mask) for j, mask in zip(offsets, masks, strict=True)]
        else:
            columns = [code.read(right + k * (2 * code.vector_bytes) + j) for j in offsets]
        lanes = (code.read_one(left + block.left_depth_stride * k) for left in lefts)
        return [
            [path.multiply_add(code, total, lane, vector) for total, vector in zip(row, columns, strict=True)]
            for row, lane in zip(sums, lanes, strict=True)
        ]

    if path.narrow_steps:  # The narrow sums fill the registers, so the wide ones stay in memory.
        wide = code.stack_vectors(2 * len(rows))
        places = [[wide + 2 * code.vector_bytes * i + j for j in offsets] for i in range(len(rows))]
        for place in chain(*places):
            code.write(place, code.every(0))
        with code.loop(block.packed_depth // path.narrow_steps) as run:
            narrow = first_sums(run, code.int16s)
            for i in range(path.narrow_steps):
                narrow = step(narrow, run * path.narrow_steps + i)
            for place, vector in zip(chain(*places), chain(*narrow), strict=True):
                code.write(place, widen(code, code.read(place), vector))
        sums = [list(map(code.read, row)) for row in places]
    else:
        firsts = first_sums(code.number(0), code.int32s if path.levels else code.floats)
        cells = [list(map(code.variable, row)) for row in firsts]
        with code.loop(block.packed_depth) as k:
            added = step([list(map(code.load, row)) for row in cells], k)
            for vector, cell in zip(chain(*added), chain(*cells), strict=True):
                code.store(vector, cell)
        sums = [list(map(code.load, row)) for row in cells]
    finish(code, path, block, rows, column, sums, masks, whole)


def finish(
    code: Code, path: Path, block: Block, rows: list[Number], column: Number, sums: list[list[Value]],
    masks: list[Value], whole: bool,
) -> None:  # fmt: skip
    """Put a tile's sums into the result. Integer sums are scaled back first."""
    address = scales_of(code, block.right_tile(code, column), block.packed_depth)
    scales = [code.read(address + j * code.vector_bytes) for j in range(len(masks)) if path.levels]
    for adds in code.either(block.accumulate > 0):
        for i, vectors in zip(rows, sums, strict=True):
            with nullcontext() if whole else code.if_then(block.rows > i):
                row_scale = code.read_one(block.left_scales + i * 4) if path.levels else None
                for j, (value, mask) in enumerate(zip(vectors, masks, strict=True)):
                    address = block.out + block.out_stride * i + column * 4 + j * code.vector_bytes
                    if path.levels:
                        value = code.sitofp(code.bitcast(value, code.int32s), code.floats)
                        value = code.fmul(code.fmul(value, scales[j]), row_scale, flags=["contract"])
                    if adds:
                        value = code.fadd(value, code.read(address, mask), flags=["contract"])
                    code.write(address, value, mask)
