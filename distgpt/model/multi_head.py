"""Multi-head attention: `attention.py` for each sequence, each head, and each block of queries.

A block of queries needs no key beyond its last token, which skips most of the masked half of the scores.
"""

from distgpt.model.activations import Batch, Workspace, query_block_size
from distgpt.model.attention import Head, attention, attention_backward, attention_probabilities
from distgpt.model.kv_cache import KVCache, append_to_kv_cache
from distgpt.model.matrix import Floats, Matrix, matrix, slice_cols, slice_rows
from distgpt.model.parameters import Shape
from distgpt.model.rope import rope, rope_backward


def multi_head_attention(
    out: Matrix, qkv: Matrix, shape: Shape, batch: Batch, work: Workspace, cache: KVCache, layer: int
) -> None:
    """Overwrite `out` with all heads' results, side by side. RoPE changes `qkv` in place."""
    size, start = shape.width // shape.heads, 0
    while start < batch.rows:
        length = sequence_length(batch, start)
        sequence = slice_rows(qkv, start, length)
        if shape.architecture.rope:
            rope(sequence, work.rope_table, batch.positions[start:])
        for h in range(shape.heads):
            head = head_of(sequence, shape.heads, h)
            if cache.sequences:
                head = append_to_kv_cache(
                    cache, shape, head, batch.sequences[start], layer, h, batch.positions[start]
                )
            head_out = slice_cols(slice_rows(out, start, length), h * size, size)
            saved = saved_probabilities(work, shape, layer, h, start)
            for first in range(0, length, query_block_size(head.keys.rows)):
                block = query_block(head, first)
                probabilities = block_probabilities(saved, head, first, work.keeps_probabilities)
                attention(
                    slice_rows(head_out, first, probabilities.rows), probabilities, block, work.attention
                )
        start += length


def multi_head_attention_backward(
    d_qkv: Matrix, d_out: Matrix, qkv: Matrix, shape: Shape, batch: Batch, work: Workspace, layer: int
) -> None:
    """Overwrite `d_qkv`."""
    size, start = shape.width // shape.heads, 0
    while start < batch.rows:
        length = sequence_length(batch, start)
        sequence, d_sequence = slice_rows(qkv, start, length), slice_rows(d_qkv, start, length)
        for h in range(shape.heads):
            head, d_head = head_of(sequence, shape.heads, h), head_of(d_sequence, shape.heads, h)
            d_head_out = slice_cols(slice_rows(d_out, start, length), h * size, size)
            saved = saved_probabilities(work, shape, layer, h, start)
            last = (length - 1) // query_block_size(length) * query_block_size(length)
            for first in range(last, -1, -query_block_size(length)):
                block, d_block = query_block(head, first), query_block(d_head, first)
                probabilities = block_probabilities(saved, head, first, work.keeps_probabilities)
                if not work.keeps_probabilities:
                    attention_probabilities(probabilities, block, work.attention)
                d_probabilities = matrix(work.d_probabilities, probabilities.rows, probabilities.cols)
                d_block_out = slice_rows(d_head_out, first, probabilities.rows)
                accumulate = first < last  # The last block sees every key, so it goes first and overwrites.
                attention_backward(
                    d_block, d_probabilities, d_block_out, probabilities, block, accumulate, work.attention
                )
        if shape.architecture.rope:
            rope_backward(d_sequence, work.rope_table, batch.positions[start:])
        start += length


def sequence_length(batch: Batch, start: int) -> int:
    """How many rows, from `start` on, belong to its sequence."""
    stop = start + 1
    while stop < batch.rows and batch.sequences[stop] == batch.sequences[start]:
        stop += 1
    return stop - start


def head_of(qkv: Matrix, heads: int, h: int) -> Head:
    """A row of `qkv` has the queries of all heads, then their keys, then their values."""
    width = qkv.cols // 3
    size = width // heads
    return Head(
        slice_cols(qkv, h * size, size),
        slice_cols(qkv, width + h * size, size),
        slice_cols(qkv, 2 * width + h * size, size),
    )


def query_block(head: Head, first: int) -> Head:
    """The block of queries that begins with query `first`, and the keys and values that it can see."""
    queries = slice_rows(head.queries, first, query_block_size(head.keys.rows))
    visible = head.keys.rows - head.queries.rows + first + queries.rows
    return Head(queries, slice_rows(head.keys, 0, visible), slice_rows(head.values, 0, visible))


def saved_probabilities(work: Workspace, shape: Shape, layer: int, h: int, start: int) -> Floats:
    """The memory for one head's probabilities, in the sequence that begins at row `start`."""
    offset = ((layer * shape.heads + h) * work.activations.stream.rows + start) * shape.context
    return work.probabilities[offset if work.keeps_probabilities else 0 :]


def block_probabilities(saved: Floats, head: Head, first: int, are_kept: bool) -> Matrix:
    block = query_block(head, first)
    return matrix(saved[first * head.keys.rows if are_kept else 0 :], block.queries.rows, block.keys.rows)
