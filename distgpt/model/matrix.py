"""Flat buffers, and matrices that are views of them. Nothing here copies a number."""

from typing import Annotated, NamedTuple

# The annotation is the buffer's item format, as in the `struct` module.
Floats = Annotated[memoryview[float], "f"]
Integers = Annotated[memoryview[int], "q"]
Tokens = Annotated[memoryview[int], "H"]


class Matrix(NamedTuple):
    """The element in row i and column j is data[i * row_step + j * col_step]."""

    data: Floats
    rows: int
    cols: int
    row_step: int
    col_step: int


def matrix(data: Floats, rows: int, cols: int) -> Matrix:
    """The start of `data`, read row after row."""
    return Matrix(data, rows, cols, cols, 1)


def following(m: Matrix, rows: int, cols: int) -> Matrix:
    """The matrix that lies right after `m` in the same buffer."""
    return matrix(m.data[m.rows * m.row_step :], rows, cols)


def transposed(m: Matrix) -> Matrix:
    return Matrix(m.data, m.cols, m.rows, m.col_step, m.row_step)


def some_rows(m: Matrix, first: int, count: int) -> Matrix:
    """Up to `count` rows, from `first` on."""
    return Matrix(m.data[first * m.row_step :], min(count, m.rows - first), m.cols, m.row_step, m.col_step)


def some_cols(m: Matrix, first: int, count: int) -> Matrix:
    """Up to `count` columns, from `first` on."""
    return transposed(some_rows(transposed(m), first, count))


def row(m: Matrix, i: int) -> Floats:
    """Row `i` of a matrix that is not transposed."""
    return m.data[i * m.row_step : i * m.row_step + m.cols]
