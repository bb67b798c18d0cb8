"""Flat buffers, and matrices that are views of them. Nothing here copies a number."""

from typing import Annotated, NamedTuple

# The annotation is the buffer's item format, as in the `struct` module.
Floats = Annotated[memoryview[float], "f"]
Integers = Annotated[memoryview[int], "q"]
Tokens = Annotated[memoryview[int], "H"]


class Matrix(NamedTuple):
    """The element in row i and column j is data[i * row_stride + j * col_stride]."""

    data: Floats
    rows: int
    cols: int
    row_stride: int
    col_stride: int


def matrix(data: Floats, rows: int, cols: int) -> Matrix:
    """The start of `data`, read row after row."""
    return Matrix(data, rows, cols, cols, 1)


def transposed(m: Matrix) -> Matrix:
    return Matrix(m.data, m.cols, m.rows, m.col_stride, m.row_stride)


def slice_rows(m: Matrix, first: int, count: int) -> Matrix:
    """Up to `count` rows, from `first` on."""
    rows = min(count, m.rows - first)
    return Matrix(m.data[first * m.row_stride :], rows, m.cols, m.row_stride, m.col_stride)


def slice_cols(m: Matrix, first: int, count: int) -> Matrix:
    """Up to `count` columns, from `first` on."""
    return transposed(slice_rows(transposed(m), first, count))


def row(m: Matrix, i: int) -> Floats:
    """Row `i` of a matrix that is not transposed."""
    return m.data[i * m.row_stride : i * m.row_stride + m.cols]
