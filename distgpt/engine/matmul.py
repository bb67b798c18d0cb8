"""The compiled `matmul`: one loop nest for every precision, around the tiles of `tiles.py`.

The factors are cut into blocks that stay in the CPU's caches. Each block is packed once (see
`packing.py` for lines, words and notes) and then used by many tiles.
"""

from typing import NamedTuple

from distgpt.engine import packing, tiles
from distgpt.engine.dialect import address, bits_of, external, from_bits
from distgpt.engine.packing import MOST_LINES
from distgpt.engine.tiles import TILE
from distgpt.engine.vectors import LANES
from distgpt.model.matrix import Floats, Matrix, row, some_cols, some_rows, transposed
from distgpt.model.primitives import Arithmetic, real

pack_square = external(packing.pack_square)
multiply_tile = external(tiles.multiply_tile)
configure_tiles = external(tiles.configure_tiles)
blas_product = external(tiles.blas_product)

DEPTH_WORDS = 256
RIGHT_WORDS = 128 * 1024  # in a block of the right factor: half of a second-level cache
STRIP = 128  # lines that are packed together when they lie side by side
SMALL = 32 * 32 * 32  # multiplications below which rounding the factors costs more than it saves

# Places in the scratch buffer, in floats.
LEFT_NOTES, RIGHT_NOTES, LEFT = 0, 3 * MOST_LINES, 6 * MOST_LINES
RIGHT = LEFT + STRIP * DEPTH_WORDS
SCRATCH_NEEDED = RIGHT + RIGHT_WORDS

USES_BLAS = False  # `build` sets this for its target before Numba reads it.


class Factor(NamedTuple):
    """Where a block's words are, packed or not. Steps are in bytes."""

    start: int
    tile_step: int  # from one tile's lines to the next's
    line_step: int
    word_step: int


def matmul(out: Matrix, a: Matrix, b: Matrix, accumulate: bool, arithmetic: Arithmetic) -> None:
    bits = arithmetic.bits if a.rows * a.cols * b.cols >= SMALL else 32
    if a.rows == 1 and b.col_step == 1:
        one_row(out, a, b, accumulate)
    elif bits == 32 and USES_BLAS:
        blas_product(
            address(out.data), out.row_step, a.rows, b.cols, a.cols,
            address(a.data), leading_step(a), order(a),
            address(b.data), leading_step(b), order(b), accumulate,
        )  # fmt: skip
    else:
        tiled(out, a, transposed(b), accumulate, bits, arithmetic.scratch)


def order(m: Matrix) -> int:
    return ord("N") if m.col_step == 1 and m.row_step >= m.cols else ord("T")


def leading_step(m: Matrix) -> int:
    return m.row_step if order(m) == ord("N") else m.col_step


def one_row(out: Matrix, a: Matrix, b: Matrix, accumulate: bool) -> None:
    """Decoding one sequence uses each weight once, so the best order is the one in memory."""
    for k in range(b.rows):
        factor, values = a.data[k * a.col_step], row(b, k)
        for j in range(b.cols):
            out.data[j] = factor * values[j] + (out.data[j] if accumulate or k else real(0))


def tiled(out: Matrix, left: Matrix, right: Matrix, accumulate: bool, bits: int, scratch: Floats) -> None:
    """Both factors have a row for each line here, and a column for each step of the depth."""
    if bits < 32:
        configure_tiles()
    per_word = 32 // bits
    # Tiles can read float32 where it lies. Packing it pays only if it is scattered and read many times.
    packs_left = bits < 32 or (left.col_step != 1 and right.rows > 2 * TILE)
    packs_right = bits < 32 or right.row_step != 1 or left.rows > 4 * TILE
    band = TILE if left.col_step == 1 else STRIP
    depth = even_blocks(left.cols, DEPTH_WORDS * per_word, LANES * per_word)
    span = even_blocks(right.rows, min(MOST_LINES, RIGHT_WORDS * per_word // depth // TILE * TILE), TILE)
    left_notes, right_notes = scratch[LEFT_NOTES:], scratch[RIGHT_NOTES:]

    for k in range(0, left.cols, depth):
        words = (min(depth, left.cols - k) + per_word - 1) // per_word
        for j in range(0, right.rows, span):
            columns = some_cols(some_rows(right, j, span), k, depth)
            b = pack(scratch[RIGHT:], right_notes, columns, bits, False) if packs_right else in_place(columns)
            for i in range(0, left.rows, band):
                rows = some_cols(some_rows(left, i, band), k, depth)
                a = pack(scratch[LEFT:], left_notes, rows, bits, True) if packs_left else in_place(rows)
                for r in range(0, rows.rows, TILE):
                    for c in range(0, columns.rows, TILE):
                        multiply_tile(
                            bits, address(row(out, i + r)[j + c :]), 4 * out.row_step,
                            min(TILE, rows.rows - r), min(TILE, columns.rows - c),
                            a.start + r // TILE * a.tile_step, a.line_step, a.word_step,
                            address(left_notes[r:]),
                            b.start + c // TILE * b.tile_step, b.word_step, address(right_notes[c:]),
                            words, accumulate or k > 0,
                        )  # fmt: skip


def even_blocks(total: int, most: int, unit: int) -> int:
    """A size for blocks of at most `most`, in whole `unit`s, that leaves no sliver at the end."""
    blocks = 1 if total <= most else (total + most - 1) // most
    return ((total + blocks - 1) // blocks + unit - 1) & -unit


def in_place(lines: Matrix) -> Factor:
    return Factor(address(lines.data), 4 * TILE * lines.row_step, 4 * lines.row_step, 4 * lines.col_step)


def pack(out: Floats, notes: Floats, lines: Matrix, bits: int, is_left: bool) -> Factor:
    """Overwrite `out` with the lines' words, reading them in the order in which they lie."""
    per_word = 32 // bits
    line_bytes = 4 * ((lines.cols + LANES * per_word - 1) & -(LANES * per_word)) // per_word
    line_step, word_step = (line_bytes, 4) if is_left else (4, 4 * TILE)
    packed = Factor(address(out), TILE * line_bytes, line_step, word_step)
    along_depth = lines.col_step == 1
    strip = LANES if along_depth else STRIP
    for first in range(0, lines.rows, strip):
        if bits == 8:
            measure(notes[first:], some_rows(lines, first, strip))
        for word in range(0, line_bytes // 4, LANES):
            k = word * per_word
            for i in range(first, min(first + strip, lines.rows), LANES):
                pack_square(
                    bits, is_left, along_depth,
                    packed.start + i // TILE * packed.tile_step + i % TILE * line_step + word * word_step,
                    line_step if is_left else word_step,
                    address(lines.data[i * lines.row_step + k * lines.col_step :]),
                    4 * (lines.row_step if along_depth else lines.col_step),
                    lines.rows - i, lines.cols - k, address(notes[i:]),
                )  # fmt: skip
    return packed


def measure(notes: Floats, lines: Matrix) -> None:
    """Overwrite each line's notes, so that its largest magnitude rounds to 127."""
    if lines.col_step == 1:
        for i in range(lines.rows):
            values, top = row(lines, i), real(1e-30)
            for k in range(lines.cols):
                top = wider(top, values[k])
            notes[i] = top
    else:
        for i in range(lines.rows):
            notes[i] = real(1e-30)
        for k in range(lines.cols):
            values = row(transposed(lines), k)
            for i in range(lines.rows):
                notes[i] = wider(notes[i], values[i])
    for i in range(lines.rows):
        top = notes[i]
        notes[i], notes[MOST_LINES + i], notes[2 * MOST_LINES + i] = real(127) / top, top / real(127), real(0)


def wider(top: float, x: float) -> float:
    """max(top, |x|). Compared as integers NaN is the largest, so it reaches the scale and is not lost."""
    return from_bits(max(bits_of(top), bits_of(abs(x))))
