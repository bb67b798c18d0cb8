"""The model's shape and its parameters. Each is declared once, as a field of `Weights` or `Block`.

All lie in one flat buffer, in the order of the declarations. Gradients and Adam's moments have the same
layout, so the optimizer sees only a vector. A matrix has a row for each input: y = x W.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, NamedTuple

from distgpt.model.matrix import Floats, Matrix, matrix


class Architecture(NamedTuple):
    learned_positions: bool  # a table of position embeddings, which also fixes the context
    rope: bool  # rotary position embeddings
    embedding_norm: bool  # RMSNorm before the first block
    final_norm: bool  # RMSNorm before the head
    squared_relu: bool
    previous_token_init: bool  # Every head starts out attending to the token before. That needs RoPE.


ARCHITECTURES = {
    "rope": Architecture(
        learned_positions=False,
        rope=True,
        embedding_norm=False,
        final_norm=True,
        squared_relu=True,
        previous_token_init=True,
    ),
    "classic": Architecture(
        learned_positions=True,
        rope=False,
        embedding_norm=True,
        final_norm=False,
        squared_relu=False,
        previous_token_init=False,
    ),
}


class Shape(NamedTuple):
    architecture: Architecture
    layers: int
    heads: int
    width: int  # of the residual stream
    context: int
    vocabulary: int


class Parameter(NamedTuple):
    """Its initial values are `constant`, or normal with `std`, or else uniform within 1 / sqrt(rows)."""

    size: Callable[[Shape], tuple[int, int]]
    constant: float | None = None
    std: Callable[[Shape], float] | None = None
    is_embedding: bool = False  # These come first. They have their own learning rate and weight decay.


def embedding_table(rows: Callable[[Shape], int]) -> Parameter:
    return Parameter(lambda s: (rows(s), s.width), std=lambda s: 0.1, is_embedding=True)


class Block(NamedTuple):
    """The two matrices that write to the residual stream start at zero, so a new block does nothing."""

    qkv: Annotated[Matrix, Parameter(lambda s: (s.width, 3 * s.width))]
    attention_out: Annotated[Matrix, Parameter(lambda s: (s.width, s.width), constant=0)]
    mlp_in: Annotated[Matrix, Parameter(lambda s: (s.width, 4 * s.width))]
    mlp_out: Annotated[Matrix, Parameter(lambda s: (4 * s.width, s.width), constant=0)]


class Weights(NamedTuple):
    """Views of the `flat` buffer: of the weights, or of their gradient."""

    tokens: Annotated[Matrix, embedding_table(lambda s: s.vocabulary)]
    positions: Annotated[Matrix, embedding_table(lambda s: s.context * s.architecture.learned_positions)]
    head: Annotated[
        Matrix, Parameter(lambda s: (s.width, s.vocabulary), std=lambda s: 0.4 / math.sqrt(s.width))
    ]
    blocks: list[Block]
    flat: Floats


@cache
def declared(owner: Any) -> dict[str, Any]:
    """The fields of a named tuple that have a declaration in their annotation, each with it."""
    found = {name: getattr(kind, "__metadata__", [""])[0] for name, kind in owner.__annotations__.items()}
    return {name: declaration for name, declaration in found.items() if not isinstance(declaration, str)}


def each_parameter(shape: Shape) -> Iterator[tuple[str, Parameter]]:
    """In the buffer's order, each with its name in a checkpoint."""
    yield from declared(Weights).items()
    for layer in range(shape.layers):
        yield from ((f"blocks.{layer}.{name}", parameter) for name, parameter in declared(Block).items())


def parameter_count(shape: Shape) -> int:
    return _count(Weights, shape) + shape.layers * block_parameter_count(shape)


def block_parameter_count(shape: Shape) -> int:
    return _count(Block, shape)


def embedding_count(shape: Shape) -> int:
    return sum(math.prod(p.size(shape)) for p in declared(Weights).values() if p.is_embedding)


def _count(owner: Any, shape: Shape) -> int:
    return sum(math.prod(parameter.size(shape)) for parameter in declared(owner).values())


def each_matrix(flat: Floats, shape: Shape) -> Iterator[tuple[str, Parameter, Matrix]]:
    start = 0
    for name, parameter in each_parameter(shape):
        rows, cols = parameter.size(shape)
        yield name, parameter, matrix(flat[start : start + rows * cols], rows, cols)
        start += rows * cols


def named_matrices(flat: Floats, shape: Shape) -> dict[str, Matrix]:
    """Those that this architecture has."""
    return {name: m for name, _, m in each_matrix(flat, shape) if m.rows * m.cols}


def weights_in(flat: Floats, shape: Shape) -> Weights:
    matrices = (m for _, _, m in each_matrix(flat, shape))
    outer = {name: next(matrices) for name in declared(Weights)}
    blocks = [Block(*(next(matrices) for _ in Block._fields)) for _ in range(shape.layers)]
    return Weights(**outer, blocks=blocks, flat=flat)
