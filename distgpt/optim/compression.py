"""Gradient compression: a matrix as small integers, for the network.

    gradient[i, j] is about row_scale[i] * level[i, j] * column_scale[j]

Adam divides each gradient by its own usual size, so a small one must keep as many digits as a large one.
Sizes differ most between rows or columns, as between a common token and a rare one. Hence both scales.
Levels are rounded up or down by chance, so that the errors average out over steps.
"""

from typing import NamedTuple

from distgpt.model.matrix import Floats, Matrix, Tokens, row, slice_rows
from distgpt.model.primitives import larger, real, whole
from distgpt.model.rng import fold_in
from distgpt.optim.adam import sum_rows

DITHER_STARTS = 256
TINY = 1e-30


class Compressed(NamedTuple):
    bits: int  # of a level: 4, 8 or 16
    column_scales: Floats
    row_scales: Floats
    lanes: Tokens  # The levels of the rows that are not all zero, in 16-bit lanes.


def dither_values(columns: int) -> list[float]:
    """Any DITHER_STARTS of them in a row are spread evenly between 0 and 1."""
    return [(i * 97 % DITHER_STARTS + 0.5) / DITHER_STARTS for i in range(DITHER_STARTS + columns)]


def lanes_in_row(columns: int, bits: int) -> int:
    return (columns * bits + 15) // 16


def compress(out: Compressed, m: Matrix, dither: Floats, key: int, scratch: Floats) -> int:
    """Overwrite `out`, and return how many of its lanes are used. NaN and infinity survive in the scales."""
    width, highest, used = lanes_in_row(m.cols, out.bits), real((1 << out.bits - 1) - 1), 0
    for i in range(m.rows):
        values = row(m, i)
        for j in range(m.cols):
            out.column_scales[j] = abs(values[j]) + (out.column_scales[j] if i else real(TINY))
    for j in range(m.cols):
        scratch[j] = real(1) / out.column_scales[j]

    for i in range(m.rows):
        values, largest = row(m, i), real(0)
        for j in range(m.cols):
            largest = larger(abs(values[j]) * scratch[j], largest)
        out.row_scales[i] = largest / highest if largest > real(TINY) else real(0)
        if out.row_scales[i] > real(0):
            lanes, factor, chances = (
                out.lanes[used:],
                highest / largest,
                dither[fold_in(key, i) % DITHER_STARTS :],
            )
            for first in range(0, m.cols, width):  # A lane holds columns that are `width` apart.
                x, inverse, chance, shift = (
                    values[first:],
                    scratch[first:],
                    chances[first:],
                    first // width * out.bits,
                )
                for j in range(min(width, m.cols - first)):
                    level = x[j] * inverse[j] * factor + highest + chance[j]
                    level = level if level > real(0) else real(0)
                    level = level if level < real(2) * highest else real(2) * highest
                    lanes[j] = whole(level) << shift | (lanes[j] if first else 0)
            used += width
    return used


def decompress(out: Matrix, source: Compressed, accumulate: bool) -> None:
    """Adds to `out` if `accumulate`, else overwrites. Every CPU gets the same bits."""
    width, mask, used = lanes_in_row(out.cols, source.bits), (1 << source.bits) - 1, 0
    for i in range(out.rows):
        lanes, row_scale = source.lanes[used:], source.row_scales[i]
        used += width * (row_scale > real(0))
        for first in range(0, out.cols, width):
            result, scales, shift = (
                row(out, i)[first:],
                source.column_scales[first:],
                first // width * source.bits,
            )
            for j in range(min(width, out.cols - first)):
                level = (
                    real(whole((lanes[j] >> shift & mask) - (mask >> 1))) if row_scale > real(0) else real(0)
                )
                value = level * row_scale * scales[j]
                result[j] = result[j] + value if accumulate else value


def sum_matrices(out: Matrix, first: Matrix, count: int, distance: int) -> None:
    """Overwrite `out` with the sum of `count` matrices, each `distance` after the one before."""
    for i in range(out.rows):
        sum_rows(row(out, i), Matrix(slice_rows(first, i, 1).data, count, out.cols, distance, 1))
