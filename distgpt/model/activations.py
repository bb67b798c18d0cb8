"""What the forward pass reads and saves, and the backward pass's gradients. Each is declared once, here."""

from array import array
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from distgpt.model.layers import Normed
from distgpt.model.matrix import Floats, Integers, Matrix, matrix
from distgpt.model.parameters import Shape, declared
from distgpt.model.primitives import Arithmetic
from distgpt.model.rope import fill_cos_sin


class Batch(NamedTuple):
    """One row for each token. Neighbouring rows of the same sequence can attend to each other."""

    rows: int
    tokens: Integers
    targets: Integers  # the token that comes next
    positions: Integers  # counted from the start of the sequence
    sequences: Integers
    dropout_seeds: Integers


class Columns(NamedTuple):
    """Declares a matrix with a row for each token. It may take the memory of one that is used up."""

    count: Callable[[Shape], int]
    overwrites: str = ""


class BlockActivations(NamedTuple):
    """What one block's forward pass saves for its backward pass."""

    attention_norm: Annotated[Normed, Columns(lambda s: s.width)]
    qkv: Annotated[Matrix, Columns(lambda s: 3 * s.width)]
    attention: Annotated[Matrix, Columns(lambda s: s.width)]  # all heads' results, side by side
    mlp_norm: Annotated[Normed, Columns(lambda s: s.width)]
    hidden: Annotated[Matrix, Columns(lambda s: 4 * s.width)]


class Activations(NamedTuple):
    """Those outside the blocks, and the gradients, which every block uses in turn."""

    stream: Annotated[Matrix, Columns(lambda s: s.width)]  # the residual stream
    embedding_norm: Annotated[Normed, Columns(lambda s: s.width * s.architecture.embedding_norm)]
    branch: Annotated[Matrix, Columns(lambda s: s.width)]  # what a block adds to the stream, before dropout
    final_norm: Annotated[Normed, Columns(lambda s: s.width * s.architecture.final_norm)]
    logits: Annotated[Matrix, Columns(lambda s: s.vocabulary)]
    probabilities: Annotated[Matrix, Columns(lambda s: s.vocabulary, overwrites="logits")]

    d_head_input: Annotated[Matrix, Columns(lambda s: s.width)]
    d_stream: Annotated[Matrix, Columns(lambda s: s.width, overwrites="stream")]
    d_branch: Annotated[Matrix, Columns(lambda s: s.width, overwrites="branch")]
    d_hidden: Annotated[Matrix, Columns(lambda s: 4 * s.width)]
    d_mlp_norm: Annotated[Matrix, Columns(lambda s: s.width, overwrites="d_head_input")]
    d_attention: Annotated[Matrix, Columns(lambda s: s.width, overwrites="d_head_input")]
    d_qkv: Annotated[Matrix, Columns(lambda s: 3 * s.width, overwrites="d_hidden")]
    d_attention_norm: Annotated[Matrix, Columns(lambda s: s.width, overwrites="d_head_input")]
    d_embedding: Annotated[Matrix, Columns(lambda s: s.width, overwrites="d_head_input")]


class Workspace(NamedTuple):
    """All the memory that a batch needs on its way through the model and back."""

    activations: Activations
    blocks: list[BlockActivations]
    keeps_probabilities: bool  # of attention. If not, the backward pass computes them again.
    probabilities: Floats  # of all layers and heads if they are kept, or else of one block of queries
    d_probabilities: Floats  # of one block of queries
    rope_table: Matrix
    linear: Arithmetic  # for the products with weights
    attention: Arithmetic
    stages_done: Integers  # where the backward pass counts them


def query_block_size(keys: int) -> int:
    """Small blocks skip more of the masked half; large ones make faster products."""
    return 32 if keys <= 128 else 64 if keys <= 512 else 128


# From here on, the declarations above become views of one buffer. None of this is compiled.


class Capacity(NamedTuple):
    rows: int
    keeps_blocks: bool  # The backward pass needs every block's activations. Otherwise all share one set.
    keeps_probabilities: bool


def workspace_size(shape: Shape, capacity: Capacity) -> int:
    return sum(_part_sizes(shape, capacity))


def workspaces(
    memory: Floats, shape: Shape, capacity: Capacity, linear: Arithmetic, attention: Arithmetic
) -> Callable[[int], Workspace]:
    """A function that gives the workspace for a batch of so many rows. All lie in the same `memory`."""
    parts = []
    for size in _part_sizes(shape, capacity):
        parts.append(memory[:size])
        memory = memory[size:]
    outer, *saved, probabilities, d_probabilities = parts
    table = _rope_table(shape.context * shape.architecture.rope, shape.width // shape.heads, memory.format)

    @lru_cache(maxsize=64)
    def for_rows(rows: int) -> Workspace:
        activations = _views(Activations, outer, shape, capacity, rows)
        blocks = [_views(BlockActivations, part, shape, capacity, rows) for part in saved]
        blocks *= 1 if capacity.keeps_blocks else shape.layers
        are_kept, stages_done = capacity.keeps_probabilities, memoryview(array("q", [0]))
        return Workspace(
            activations,
            blocks,
            are_kept,
            probabilities,
            d_probabilities,
            table,
            linear,
            attention,
            stages_done,
        )

    return for_rows


@lru_cache(maxsize=4)
def _rope_table(positions: int, head_size: int, item: str) -> Matrix:
    """It is only read, so all workspaces share it."""
    zeros: Any = memoryview(array(item, [0]) * (positions * head_size + 1))
    fill_cos_sin(table := matrix(zeros, positions, head_size))
    return table


def _part_sizes(shape: Shape, capacity: Capacity) -> list[int]:
    outer, block = (_offsets(owner, shape, capacity)[1] for owner in (Activations, BlockActivations))
    one_query_block = query_block_size(shape.context) * shape.context
    every_head = _cache_lines(shape.layers * shape.heads * capacity.rows * shape.context)
    return [
        outer,
        *[block] * (shape.layers if capacity.keeps_blocks else 1),
        every_head if capacity.keeps_probabilities else one_query_block,
        one_query_block,
    ]


@lru_cache(maxsize=16)
def _offsets(owner: Any, shape: Shape, capacity: Capacity) -> tuple[dict[str, int], int]:
    """Where each field starts, and the size of them all. Each has a spare column, for a norm's scales."""
    fields, offsets, size = declared(owner), dict[str, int](), 0
    for name, columns in fields.items():
        if columns.overwrites:
            offsets[name] = offsets[columns.overwrites]
        else:
            widest = max(c.count(shape) for other, c in fields.items() if name in (other, c.overwrites))
            offsets[name] = size
            size += _cache_lines(capacity.rows) * (_row_stride(widest) + 1)
    return offsets, size


def _views(owner: Any, memory: Floats, shape: Shape, capacity: Capacity, rows: int) -> Any:
    views = []
    for name, start in _offsets(owner, shape, capacity)[0].items():
        cols = declared(owner)[name].count(shape)
        scales, values = memory[start:], memory[start + _cache_lines(capacity.rows) :]
        view = Matrix(values, rows, cols, _row_stride(cols), 1)
        views.append(Normed(view, scales) if owner.__annotations__[name].__origin__ is Normed else view)
    return owner(*views)


def _row_stride(cols: int) -> int:
    """Never a multiple of 256 floats, with which a column's numbers would compete for a few cache sets."""
    return _cache_lines(cols) + (16 if cols and _cache_lines(cols) % 256 == 0 else 0)


def _cache_lines(floats: int) -> int:
    """Rounded up to whole lines of 16 floats."""
    return (floats + 15) // 16 * 16
