"""Causal attention for one head and one sequence: the only place where tokens see each other.

    probabilities = softmax(queries keys^T / sqrt(head size)), over the keys that a query may see
    out = probabilities values

Queries go in bands. A band needs no key beyond its last query, which skips most of the masked half.
"""

import math
from typing import NamedTuple

from distgpt.model.layers import softmax
from distgpt.model.matrix import Floats, Integers, Matrix, matrix, row, some_cols, some_rows, transposed
from distgpt.model.primitives import Arithmetic, matmul, real

THETA = 10_000


class Head(NamedTuple):
    """When decoding there are more keys than queries: the queries are then the sequence's last tokens."""

    queries: Matrix
    keys: Matrix
    values: Matrix


class Maps(NamedTuple):
    """Room for a head's probabilities: for all its bands if they are `kept`, or else for one at a time."""

    data: Floats
    kept: bool


def head_of(qkv: Matrix, heads: int, head: int) -> Head:
    width = qkv.cols // 3
    size = width // heads
    return Head(
        some_cols(qkv, head * size, size),
        some_cols(qkv, width + head * size, size),
        some_cols(qkv, 2 * width + head * size, size),
    )


def visible_keys(head: Head, query: int) -> int:
    """The causal mask: a token sees those before it, and itself."""
    return head.keys.rows - head.queries.rows + query + 1


def band_size(keys: int) -> int:
    """Narrow bands skip more of the masked half; wide ones make larger, faster products."""
    return 32 if keys <= 128 else 64 if keys <= 512 else 128


def band_of(maps: Maps, head: Head, first: int) -> Matrix:
    """Where the band that begins with query `first` has its probabilities."""
    queries = min(band_size(head.keys.rows), head.queries.rows - first)
    data = maps.data[first * head.keys.rows if maps.kept else 0 :]
    return matrix(data, queries, visible_keys(head, first + queries - 1))


def weigh(band: Matrix, head: Head, first: int, arithmetic: Arithmetic) -> None:
    """Overwrite a band with its probabilities."""
    queries, keys = some_rows(head.queries, first, band.rows), some_rows(head.keys, 0, band.cols)
    matmul(band, queries, transposed(keys), False, arithmetic)
    for i in range(band.rows):
        scores, visible = row(band, i), visible_keys(head, first + i)
        for j in range(band.cols - band.rows, band.cols):  # Keys before the band are visible to all of it.
            scores[j] += real(0) if j < visible else real(-math.inf)
    for i in range(band.rows):
        softmax(row(band, i), band.cols, real(1 / math.sqrt(keys.cols)))


def attend(out: Matrix, maps: Maps, head: Head, arithmetic: Arithmetic) -> None:
    """Overwrite each row of `out` with the average of the values, weighted by that query's probabilities."""
    for first in range(0, out.rows, band_size(head.keys.rows)):
        band = band_of(maps, head, first)
        weigh(band, head, first, arithmetic)
        matmul(
            some_rows(out, first, band.rows), band, some_rows(head.values, 0, band.cols), False, arithmetic
        )


def attend_backward(
    d: Head, d_out: Matrix, maps: Maps, head: Head, spare: Floats, arithmetic: Arithmetic
) -> None:
    """Overwrite the gradients of the queries, keys and values. `spare` has room for one band."""
    size = band_size(head.keys.rows)
    last = (d_out.rows - 1) // size * size
    for first in range(last, -1, -size):
        band = band_of(maps, head, first)
        if not maps.kept:
            weigh(band, head, first, arithmetic)
        accumulate = first < last  # The last band sees every key, so it goes first and overwrites.
        d_rows, d_band = some_rows(d_out, first, band.rows), matrix(spare, band.rows, band.cols)
        queries, keys = some_rows(head.queries, first, band.rows), some_rows(head.keys, 0, band.cols)

        matmul(some_rows(d.values, 0, band.cols), transposed(band), d_rows, accumulate, arithmetic)
        matmul(d_band, d_rows, transposed(some_rows(head.values, 0, band.cols)), False, arithmetic)
        softmax_backward(d_band, band, real(1 / math.sqrt(keys.cols)))
        matmul(some_rows(d.queries, first, band.rows), d_band, keys, False, arithmetic)
        matmul(some_rows(d.keys, 0, band.cols), transposed(d_band), queries, accumulate, arithmetic)


def softmax_backward(d: Matrix, p: Matrix, scale: float) -> None:
    """In place, from d_p to the scores' gradient: scale * p * (d_p - sum(p * d_p)). Masked p are zero."""
    for i in range(p.rows):
        gradient, probabilities = row(d, i), row(p, i)
        mean = real(0)
        for j in range(p.cols):
            mean += probabilities[j] * gradient[j]
        for j in range(p.cols):
            gradient[j] = scale * probabilities[j] * (gradient[j] - mean)


def turn_of(pair: int, pairs: int) -> float:
    """The angle by which one position turns a pair of a head's dimensions."""
    return math.pow(THETA, -pair / pairs)


def tabulate_turns(out: Matrix) -> None:
    """Row p holds the cosines, then the sines, of the angles by which position p turns each pair."""
    half = out.cols // 2
    for position in range(out.rows):
        turns = row(out, position)
        for j in range(half):
            angle = position * turn_of(j, half)
            turns[j], turns[half + j] = math.cos(angle), math.sin(angle)


def rotate(qkv: Matrix, turns: Matrix, positions: Integers, direction: float) -> None:
    """Rotary positions, in place: turn dimensions (j, j + half) of every query and key as a plane.

    A query times a key then depends on their distance alone. Direction -1 is the backward pass.
    """
    half = turns.cols // 2
    for i in range(qkv.rows):
        turn = row(turns, positions[i])
        for head in range(2 * qkv.cols // 3 // turns.cols):
            values = row(qkv, i)[head * turns.cols :]
            for j in range(half):
                x, y, cos, sin = values[j], values[half + j], turn[j], turn[half + j] * direction
                values[j] = x * cos - y * sin
                values[half + j] = y * cos + x * sin
