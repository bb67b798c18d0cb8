"""A panel: a block of a factor, rounded (`rounding.py`) and laid out in the order in which tiles read it.

The right panel has a run of vector pairs for each tile of columns:

    the lanes, one pair for each step along the depth
    for integers, the columns' scales
    with a zero point, the sums to start from, which cancel it: one pair, or one for each `narrow_steps`
"""

from distgpt.engine.matmul.path import Path
from distgpt.engine.matmul.vectors import Code, Number


def transpose(
    code: Code, path: Path, out: Number, out_stride: Number, out_step: Number, source: Number,
    source_stride: Number, source_step: Number, squares: Number,
) -> None:  # fmt: skip
    """Overwrite squares of lanes x lanes, which lie a `step` apart, with the source's transposed."""
    lanes, half = code.lanes, code.lanes // 2
    with code.loop(squares) as s:
        square = [code.read(source + source_step * s + source_stride * i) for i in range(lanes)]
        for _ in range(lanes.bit_length() - 1):  # Each round is a perfect shuffle.
            square = [
                code.shuffle(
                    square[i], square[i + half], [start + j // 2 + j % 2 * lanes for j in range(lanes)]
                )
                for i in range(half)
                for start in (0, half)
            ]
        for i, vector in enumerate(square):
            code.write(out + out_step * s + out_stride * i, vector)


def scales_of(code: Code, tile: Number, packed_depth: Number) -> Number:
    return tile + packed_depth * (2 * code.vector_bytes)


def first_sums_of(code: Code, tile: Number, packed_depth: Number, run: Number) -> Number:
    return tile + (packed_depth + run + 1) * (2 * code.vector_bytes)


def complete_right_panel(
    code: Code, path: Path, panel: Number, tile_stride: Number, scales: Number, cols: Number,
    packed_depth: Number,
) -> None:  # fmt: skip
    """Put after each tile's lanes what turns their integer products back into floats."""
    if not path.levels:
        return
    pair, halves = 2 * code.vector_bytes, (0, code.vector_bytes)
    with code.loop(cols.blocks_of(2 * code.lanes)) as t:
        tile = panel + tile_stride * t
        for half in halves:
            code.write(scales_of(code, tile, packed_depth) + half, code.read(scales + t * pair + half))
        if path.zero_point and path.multiply_add:
            steps = code.number(path.narrow_steps) if path.narrow_steps else packed_depth
            runs = packed_depth // path.narrow_steps if path.narrow_steps else code.number(1)
            kind = code.int16s if path.narrow_steps else code.int32s
            zero_points = code.every(path.zero_point * 0x01010101)
            with code.loop(runs) as run:
                sums = [code.variable(kind(None)) for _ in halves]
                with code.loop(steps) as k:
                    for cell, half in zip(sums, halves, strict=True):
                        right = code.read(tile + (run * steps + k) * pair + half)
                        code.store(path.multiply_add(code, code.load(cell), zero_points, right), cell)
                for cell, half in zip(sums, halves, strict=True):
                    code.write(first_sums_of(code, tile, packed_depth, run) + half, code.neg(code.load(cell)))
