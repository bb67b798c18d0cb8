"""The GPT: its forward pass from tokens to logits, and its backward pass from the loss to the weights.

    stream = embedding(tokens)
    for each block:
        stream += attention(rmsnorm(stream) qkv) attention_out
        stream += relu(rmsnorm(stream) mlp_in) mlp_out
    logits = stream head

`classic` adds a table of positions and normalises the embedding. `rope` rotates queries and keys,
squares the ReLU and normalises before the head.
"""

from typing import NamedTuple

from distgpt.model.attention import attend, attend_backward, head_of, rotate
from distgpt.model.batch import Batch, sequence_length
from distgpt.model.cache import Cache, remember
from distgpt.model.layers import (
    clear,
    copy,
    cross_entropy,
    dropout,
    embed,
    embed_backward,
    linear_backward,
    relu,
    relu_backward,
    rmsnorm,
    rmsnorm_backward,
)
from distgpt.model.matrix import Floats, Matrix, some_cols, some_rows
from distgpt.model.parameters import Shape, block_of, ends_of
from distgpt.model.primitives import matmul, real
from distgpt.model.workspace import Workspace, common_of, maps_of, saved_of, spare_band


class Model(NamedTuple):
    shape: Shape
    weights: Floats
    dropout: float


class Gradient(NamedTuple):
    """Where backward puts the weights' gradient, and whether it adds to what is there."""

    flat: Floats
    accumulate: bool


def score(model: Model, batch: Batch, work: Workspace) -> float:
    """The batch's loss, summed over its rows."""
    forward(model, batch, work, Cache(work.memory, 0))
    return cross_entropy(common_of(work, model.shape, batch.rows).logits, batch.targets)


def forward(model: Model, batch: Batch, work: Workspace, cache: Cache) -> None:
    """Leave the logits of each row's next token in the workspace."""
    shape = model.shape
    ends, common = ends_of(model.weights, shape), common_of(work, shape, batch.rows)
    stream = common.stream

    clear(stream)
    embed(stream, ends.tokens, batch.tokens)
    if not shape.rotary:
        embed(stream, ends.positions, batch.positions)
        rmsnorm(common.extra, stream)
        copy(stream, common.extra.values)
    if model.dropout:
        dropout(stream, stream, model.dropout, batch.keys, 0, False)

    for layer in range(shape.layers):
        weights, saved = block_of(model.weights, shape, layer), saved_of(work, shape, batch.rows, layer)

        rmsnorm(saved.attention_in, stream)
        matmul(saved.qkv, saved.attention_in.values, weights.qkv, False, work.linear)
        attention(saved.mixed, saved.qkv, shape, batch, work, cache, layer)
        add_to_stream(saved.mixed, weights.attention_out, model, batch, work, 2 * layer + 1)

        rmsnorm(saved.mlp_in, stream)
        matmul(saved.hidden, saved.mlp_in.values, weights.mlp_in, False, work.linear)
        relu(saved.hidden, shape.rotary)
        add_to_stream(saved.hidden, weights.mlp_out, model, batch, work, 2 * layer + 2)

    if shape.rotary:
        rmsnorm(common.extra, stream)
    matmul(common.logits, common.extra.values if shape.rotary else stream, ends.head, False, work.precise)


def backward(gradient: Gradient, model: Model, batch: Batch, work: Workspace) -> None:
    """`forward`, line by line from its end. The logits have been replaced by their gradient."""
    shape, add = model.shape, gradient.accumulate
    ends, d_ends = ends_of(model.weights, shape), ends_of(gradient.flat, shape)
    common = common_of(work, shape, batch.rows)
    d_stream, d_narrow, d_hidden = common.stream, common.narrow, common.wide
    d_qkv = some_cols(common.wide, 0, 3 * shape.width)

    head_in = common.extra.values if shape.rotary else common.stream
    linear_backward(d_narrow, d_ends.head, common.logits, head_in, ends.head, add, work.precise)
    if shape.rotary:
        clear(d_stream)
        rmsnorm_backward(d_stream, d_narrow, common.extra)
    else:
        copy(d_stream, d_narrow)

    for layer in range(shape.layers - 1, -1, -1):
        weights, saved = block_of(model.weights, shape, layer), saved_of(work, shape, batch.rows, layer)
        d = block_of(gradient.flat, shape, layer)

        d_out = add_to_stream_backward(model, batch, work, 2 * layer + 2)
        linear_backward(d_hidden, d.mlp_out, d_out, saved.hidden, weights.mlp_out, add, work.linear)
        relu_backward(d_hidden, saved.hidden, shape.rotary)
        linear_backward(d_narrow, d.mlp_in, d_hidden, saved.mlp_in.values, weights.mlp_in, add, work.linear)
        rmsnorm_backward(d_stream, d_narrow, saved.mlp_in)

        d_out = add_to_stream_backward(model, batch, work, 2 * layer + 1)
        linear_backward(
            d_narrow, d.attention_out, d_out, saved.mixed, weights.attention_out, add, work.linear
        )
        attention_backward(d_qkv, d_narrow, saved.qkv, shape, batch, work, layer)
        linear_backward(d_narrow, d.qkv, d_qkv, saved.attention_in.values, weights.qkv, add, work.linear)
        rmsnorm_backward(d_stream, d_narrow, saved.attention_in)

    if model.dropout:
        dropout(d_stream, d_stream, model.dropout, batch.keys, 0, False)
    if not add:
        clear(d_ends.tokens)
        clear(d_ends.positions)
    if not shape.rotary:
        clear(d_narrow)
        rmsnorm_backward(d_narrow, d_stream, common.extra)
        embed_backward(d_ends.positions, d_narrow, batch.positions)
    embed_backward(d_ends.tokens, d_stream if shape.rotary else d_narrow, batch.tokens)


def add_to_stream(x: Matrix, w: Matrix, model: Model, batch: Batch, work: Workspace, place: int) -> None:
    """stream += dropout(x w)"""
    common = common_of(work, model.shape, batch.rows)
    if model.dropout:
        matmul(common.dropped, x, w, False, work.linear)
        dropout(common.stream, common.dropped, model.dropout, batch.keys, place, True)
    else:
        matmul(common.stream, x, w, True, work.linear)


def add_to_stream_backward(model: Model, batch: Batch, work: Workspace, place: int) -> Matrix:
    """The gradient of x w: the stream's own, through the same mask."""
    common = common_of(work, model.shape, batch.rows)
    if not model.dropout:
        return common.stream
    dropout(common.dropped, common.stream, model.dropout, batch.keys, place, False)
    return common.dropped


def attention(
    mixed: Matrix, qkv: Matrix, shape: Shape, batch: Batch, work: Workspace, cache: Cache, layer: int
) -> None:
    """Overwrite `mixed` with every head's attention, within each sequence. Rotates `qkv` in place."""
    size = shape.width // shape.heads
    first = 0
    while first < batch.rows:
        length = sequence_length(batch, first)
        inputs, out = some_rows(qkv, first, length), some_rows(mixed, first, length)
        if shape.rotary:
            rotate(inputs, work.turns, batch.positions[first:], real(1))
        for h in range(shape.heads):
            head = head_of(inputs, shape.heads, h)
            if cache.sequences:
                head = remember(cache, shape, head, batch.sequences[first], layer, h, batch.positions[first])
            attend(some_cols(out, h * size, size), maps_of(work, shape, layer, h, first), head, work.precise)
        first += length


def attention_backward(
    d_qkv: Matrix, d_mixed: Matrix, qkv: Matrix, shape: Shape, batch: Batch, work: Workspace, layer: int
) -> None:
    """Overwrite `d_qkv`."""
    size = shape.width // shape.heads
    first = 0
    while first < batch.rows:
        length = sequence_length(batch, first)
        inputs, d_inputs = some_rows(qkv, first, length), some_rows(d_qkv, first, length)
        for h in range(shape.heads):
            head, d_head = head_of(inputs, shape.heads, h), head_of(d_inputs, shape.heads, h)
            d_out = some_cols(some_rows(d_mixed, first, length), h * size, size)
            maps = maps_of(work, shape, layer, h, first)
            attend_backward(d_head, d_out, maps, head, spare_band(work, shape), work.precise)
        if shape.rotary:
            rotate(d_inputs, work.turns, batch.positions[first:], real(-1))
        first += length
