"""The product of one row with a matrix, as in decoding one sequence.

That uses each weight once, so memory sets its speed, and several cores read faster than one. A large matrix
is cut into fixed parts, which any thread may claim. Their results are added in order, so it does not matter
which thread had which.
"""

from distgpt.engine.dialect import address, atomic_add, atomic_read, atomic_write, floats_at, integers
from distgpt.engine.matmul.packing import MAILBOX_BYTES, round_up
from distgpt.model.matrix import Floats, Integers, Matrix, row, slice_cols, slice_rows
from distgpt.model.primitives import Arithmetic, real

PARTS = 8
LARGE = 32 * 1024  # floats
MAX_COLUMNS = 16 * 1024  # at a time, so that the parts' results fit in the scratch buffer
IDLE_READS = 4_000_000  # about a millisecond's

# The mailbox at the start of the scratch buffer. Each counter has a cache line of its own.
UNCLAIMED, FINISHED = 0, 8
X, X_STRIDE, B, B_STRIDE, ROWS, COLS = range(16, 22)


def one_row(out: Matrix, x: Matrix, b: Matrix, accumulate: bool, scratch: Floats) -> None:
    if b.rows * b.cols < LARGE or b.rows < 4 * PARTS:
        multiply(out.data, x, b, accumulate)
        return
    mailbox = integers(scratch)
    for first in range(0, b.cols, MAX_COLUMNS):
        columns, result = slice_cols(b, first, MAX_COLUMNS), out.data[first:]
        mailbox[X], mailbox[X_STRIDE] = address(x.data), x.col_stride
        mailbox[B], mailbox[B_STRIDE] = address(columns.data), b.row_stride
        mailbox[ROWS], mailbox[COLS], mailbox[FINISHED] = b.rows, columns.cols, 0
        atomic_write(mailbox[UNCLAIMED:], PARTS)
        while atomic_read(mailbox[FINISHED:]) < PARTS:
            do_a_part(mailbox, scratch)
        results = results_of_parts(scratch, columns.cols)
        for j in range(columns.cols):
            total = results.data[j]
            for part in range(1, PARTS):
                total += row(results, part)[j]
            result[j] = result[j] + total if accumulate else total


def assist(arithmetic: Arithmetic) -> None:
    idle = 0
    while idle < IDLE_READS:
        idle = 0 if do_a_part(integers(arithmetic.scratch), arithmetic.scratch) else idle + 1


def do_a_part(mailbox: Integers, scratch: Floats) -> bool:
    """Returns whether there was one. The product's description stays as it is until all have finished."""
    if atomic_read(mailbox[UNCLAIMED:]) <= 0:
        return False
    part = PARTS - atomic_add(mailbox[UNCLAIMED:], -1)
    if part >= PARTS:  # Another thread was quicker.
        return False
    x = Matrix(floats_at(mailbox[X]), 1, mailbox[ROWS], 0, mailbox[X_STRIDE])
    b = Matrix(floats_at(mailbox[B]), mailbox[ROWS], mailbox[COLS], mailbox[B_STRIDE], 1)
    start, stop = b.rows * part // PARTS, b.rows * (part + 1) // PARTS
    out = row(results_of_parts(scratch, b.cols), part)
    multiply(out, slice_cols(x, start, stop - start), slice_rows(b, start, stop - start), False)
    atomic_add(mailbox[FINISHED:], 1)
    return True


def results_of_parts(scratch: Floats, cols: int) -> Matrix:
    return Matrix(scratch[MAILBOX_BYTES // 4 :], PARTS, cols, round_up(cols, 16), 1)


def multiply(out: Floats, x: Matrix, b: Matrix, accumulate: bool) -> None:
    """In the order in which the weights lie in memory."""
    step, fours = x.col_stride, b.rows & -4
    for k in range(0, fours, 4):  # Four rows at a time, to write the result less often.
        x0, x1, x2, x3 = (
            x.data[k * step],
            x.data[(k + 1) * step],
            x.data[(k + 2) * step],
            x.data[(k + 3) * step],
        )
        b0, b1, b2, b3 = row(b, k), row(b, k + 1), row(b, k + 2), row(b, k + 3)
        for j in range(b.cols):
            before = out[j] if accumulate or k else real(0)
            out[j] = before + x0 * b0[j] + x1 * b1[j] + x2 * b2[j] + x3 * b3[j]
    for k in range(fours, b.rows):
        factor, values = x.data[k * step], row(b, k)
        for j in range(b.cols):
            out[j] = factor * values[j] + (out[j] if accumulate or k else real(0))
