"""The initial weights."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from distgpt.model.matrix import Floats, Matrix, row
from distgpt.model.parameters import Shape, Weights, each_matrix, weights_in
from distgpt.model.rng import FOR_WEIGHTS, fold_in, normal, uniform
from distgpt.model.rope import frequency


def initialize(flat: Floats, shape: Shape, seed: int, std: float, compiled: Callable[[Any], Any]) -> None:
    """As declared or, unless it is 0, with `std` for all that are random. `compiled(f)` runs `f` fast."""
    keys = (fold_in(fold_in(seed, FOR_WEIGHTS), number) for number in itertools.count())
    for _, parameter, m in each_matrix(flat, shape):
        if parameter.constant is not None:
            compiled(fill_constant)(m, parameter.constant)
        else:
            compiled(fill_random)(m, next(keys), std or (parameter.std(shape) if parameter.std else 0))
    if shape.architecture.previous_token_init and not std:
        compiled(attend_to_previous_token)(weights_in(flat, shape), shape)


def fill_constant(out: Matrix, value: float) -> None:
    for i in range(out.rows * out.cols):
        out.data[i] = value


def fill_random(out: Matrix, key: int, std: float) -> None:
    """Overwrite with normal numbers or, if `std` is 0, with uniform ones within 1 / sqrt(rows)."""
    for i in range(out.rows):
        values, row_key = row(out, i), fold_in(key, i)
        for j in range(out.cols):
            if std:
                values[j] = std * normal(fold_in(row_key, j))
            else:
                values[j] = (2 * uniform(fold_in(row_key, j)) - 1) / math.sqrt(out.rows)


def attend_to_previous_token(weights: Weights, shape: Shape) -> None:
    """Make every head start out attending to the token before, which it would take many steps to discover.

    All embeddings get the same number added, and queries and keys read it back, as if they had a bias.
    RoPE then rotates the two apart by their distance. Each key is rotated by one position in advance, so
    it matches best the query that follows it.
    """
    tokens, half = weights.tokens, shape.width // shape.heads // 2
    for i in range(tokens.rows * tokens.cols):
        tokens.data[i] += 0.1
    bias = 4 / shape.width
    for pair in range((3 * half + 7) // 8):  # The other pairs rotate too slowly to tell neighbours apart.
        cos, sin = math.cos(frequency(pair, half)), math.sin(frequency(pair, half))
        for layer in range(shape.layers):
            for i in range(shape.width):
                values = row(weights.blocks[layer].qkv, i)
                for query in range(pair, shape.width, 2 * half):  # this pair's column in each head
                    values[query] += bias
                    values[shape.width + query] += bias * cos
                    values[shape.width + query + half] += bias * sin
