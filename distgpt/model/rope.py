"""RoPE, rotary position embeddings. Dimensions j and j + half of a head are a pair, rotated as a plane.

Each query and key is rotated by an angle in proportion to its position. Their product then depends on
their distance alone.
"""

import math

from distgpt.model.matrix import Integers, Matrix, row
from distgpt.model.primitives import real

THETA = 10_000


def frequency(pair: int, pairs: int) -> float:
    """The angle by which one position rotates a pair."""
    return math.pow(THETA, -pair / pairs)


def fill_cos_sin(cos_sin_table: Matrix) -> None:
    """Row p holds the cosines, then the sines, of each pair's angle at position p."""
    half = cos_sin_table.cols // 2
    for position in range(cos_sin_table.rows):
        cos_sin = row(cos_sin_table, position)
        for pair in range(half):
            angle = position * frequency(pair, half)
            cos_sin[pair], cos_sin[half + pair] = math.cos(angle), math.sin(angle)


def rope(qkv: Matrix, cos_sin_table: Matrix, positions: Integers) -> None:
    """In place: rotate every head's queries and keys."""
    rotate(qkv, cos_sin_table, positions, real(1))


def rope_backward(d_qkv: Matrix, cos_sin_table: Matrix, positions: Integers) -> None:
    """In place. The transpose of a rotation is the rotation back."""
    rotate(d_qkv, cos_sin_table, positions, real(-1))


def rotate(qkv: Matrix, cos_sin_table: Matrix, positions: Integers, direction: float) -> None:
    half = cos_sin_table.cols // 2
    for i in range(qkv.rows):
        cos_sin = row(cos_sin_table, positions[i])
        for head in range(
            2 * qkv.cols // 3 // cos_sin_table.cols
        ):  # The last third, the values, stays as it is.
            values = row(qkv, i)[head * cos_sin_table.cols :]
            for j in range(half):
                x, y, cos, sin = values[j], values[half + j], cos_sin[j], cos_sin[half + j] * direction
                values[j] = x * cos - y * sin
                values[half + j] = y * cos + x * sin
