"""Packing the weights for the compiled product once a step, where each product would pack them again."""

from distgpt.model.matrix import Floats, Integers, Matrix
from distgpt.model.primitives import Arithmetic

ENTRY = 5  # numbers in the table for a matrix: its address, rows, columns, row stride, and its copy's address


def prepack(out: Floats, room: int, b: Matrix, arithmetic: Arithmetic) -> int:
    """Overwrite `out` with `b` as a product's right factor, if it fits in `room` floats. Returns its floats.

    The plain product needs no packing. The compiled engine replaces this function along with that.
    """
    return 0


def find_prepacked(table: Integers, address: int, b: Matrix) -> int:
    """The address of the packed copy of `b`, or 0. A zero ends the table."""
    while table[0]:
        if table[0] == address and table[1] == b.rows and table[2] == b.cols and table[3] == b.row_stride:
            return table[4]
        table = table[ENTRY:]
    return 0
