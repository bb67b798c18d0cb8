"""The model's shape, and where each weight matrix lies in the one flat buffer of parameters.

Gradients and Adam's averages have the same layout, so the optimizer sees only a vector.
A weight matrix has a row for each input and a column for each output: y = x W.
"""

import math
from typing import NamedTuple

from distgpt.model.attention import turn_of
from distgpt.model.matrix import Floats, Matrix, following, matrix, row
from distgpt.model.noise import FOR_WEIGHTS, mix, normal, uniform


class Shape(NamedTuple):
    rotary: bool  # True for the `rope` architecture, False for `classic`
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int


class Ends(NamedTuple):
    """The weights before the first block and after the last."""

    tokens: Matrix
    positions: Matrix  # has no rows where positions are rotary
    head: Matrix


class Block(NamedTuple):
    qkv: Matrix
    attention_out: Matrix
    mlp_in: Matrix
    mlp_out: Matrix


def embedding_count(shape: Shape) -> int:
    """How many parameters, at the start of the buffer, are looked up instead of multiplied."""
    return (shape.vocabulary + (0 if shape.rotary else shape.context)) * shape.width


def block_start(shape: Shape, layer: int) -> int:
    return embedding_count(shape) + shape.width * shape.vocabulary + layer * 12 * shape.width * shape.width


def parameter_count(shape: Shape) -> int:
    return block_start(shape, shape.layers)


def ends_of(flat: Floats, shape: Shape) -> Ends:
    tokens = matrix(flat, shape.vocabulary, shape.width)
    positions = following(tokens, 0 if shape.rotary else shape.context, shape.width)
    return Ends(tokens, positions, following(positions, shape.width, shape.vocabulary))


def block_of(flat: Floats, shape: Shape, layer: int) -> Block:
    width = shape.width
    qkv = matrix(flat[block_start(shape, layer) :], width, 3 * width)
    attention_out = following(qkv, width, width)
    mlp_in = following(attention_out, width, 4 * width)
    return Block(qkv, attention_out, mlp_in, following(mlp_in, 4 * width, width))


def named_matrices(flat: Floats, shape: Shape) -> dict[str, Matrix]:
    """Every weight matrix by its name in a checkpoint, in the buffer's order."""
    named = {name: m for name, m in ends_of(flat, shape)._asdict().items() if m.rows}
    for layer in range(shape.layers):
        named |= {f"blocks.{layer}.{name}": m for name, m in block_of(flat, shape, layer)._asdict().items()}
    return named


def initialize(weights: Floats, shape: Shape, seed: int, deviation: float) -> None:
    """Draw the first weights into a zeroed buffer: all with `deviation`, or if it is 0 each with its own.

    The two matrices that write to the residual stream stay zero, so every block starts by doing nothing.
    """
    key = mix(seed, FOR_WEIGHTS)
    ends = ends_of(weights, shape)
    draw(ends.tokens, mix(key, 0), deviation if deviation else 0.1)
    draw(ends.positions, mix(key, 1), deviation if deviation else 0.1)
    draw(ends.head, mix(key, 2), deviation if deviation else 0.4 / math.sqrt(shape.width))
    for layer in range(shape.layers):
        block = block_of(weights, shape, layer)
        draw(block.qkv, mix(key, 3 + 2 * layer), deviation)
        draw(block.mlp_in, mix(key, 4 + 2 * layer), deviation)
    if shape.rotary and not deviation:
        look_back(weights, shape)


def look_back(weights: Floats, shape: Shape) -> None:
    """Make every head start out attending to the token before, which it would take many steps to discover.

    All embeddings get the same number added, and queries and keys read it back, as if they had a bias.
    Rotary positions then turn the two apart by their distance. Each key gets one position's turn in
    advance, so it matches best the query that follows it.
    """
    tokens, half = ends_of(weights, shape).tokens, shape.width // shape.heads // 2
    for i in range(tokens.rows * tokens.cols):
        tokens.data[i] += 0.1
    share = 4 / shape.width
    for j in range((3 * half + 7) // 8):  # The other pairs turn too slowly to tell neighbours apart.
        cos, sin = math.cos(turn_of(j, half)), math.sin(turn_of(j, half))
        for layer in range(shape.layers):
            qkv = block_of(weights, shape, layer).qkv
            for i in range(shape.width):
                values = row(qkv, i)
                for query in range(j, shape.width, 2 * half):  # this pair's place in each head
                    values[query] += share
                    values[shape.width + query] += share * cos
                    values[shape.width + query + half] += share * sin


def draw(out: Matrix, key: int, deviation: float) -> None:
    """Overwrite with normal numbers or, if `deviation` is 0, with uniform ones within 1 / sqrt(inputs)."""
    for i in range(out.rows):
        values, row_key = row(out, i), mix(key, i)
        for j in range(out.cols):
            if deviation:
                values[j] = deviation * normal(mix(row_key, j))
            else:
                values[j] = (2 * uniform(mix(row_key, j)) - 1) / math.sqrt(out.rows)
