"""The GPT: its forward pass from tokens to logits, and its backward pass from the loss to the weights.

stream = embedding(tokens)
for each block:
    stream += attention(rmsnorm(stream) @ qkv) @ attention_out
    stream += relu(rmsnorm(stream) @ mlp_in) @ mlp_out
logits = rmsnorm(stream) @ head
"""

from typing import NamedTuple

from distgpt.model import layers
from distgpt.model.activations import Batch, Workspace
from distgpt.model.kv_cache import KVCache
from distgpt.model.matrix import Matrix
from distgpt.model.multi_head import multi_head_attention, multi_head_attention_backward
from distgpt.model.parameters import Shape, Weights
from distgpt.model.primitives import announce


class Model(NamedTuple):
    shape: Shape
    weights: Weights
    dropout: float


def forward(model: Model, batch: Batch, work: Workspace, cache: KVCache) -> None:
    """Overwrite the workspace's `logits` with those of each row's next token."""
    forward_to_head(model, batch, work, cache)
    layers.linear(
        work.activations.logits, head_input(model.shape, work), model.weights.head, False, work.linear
    )


def forward_to_head(model: Model, batch: Batch, work: Workspace, cache: KVCache) -> None:
    """All but the head, which training may replace with `sampled_softmax.py`."""
    shape, weights, a = model.shape, model.weights, work.activations

    layers.clear(a.stream)
    layers.embed(a.stream, weights.tokens, batch.tokens)
    if shape.architecture.learned_positions:
        layers.embed(a.stream, weights.positions, batch.positions)
    if shape.architecture.embedding_norm:
        layers.rmsnorm(a.embedding_norm, a.stream)
        layers.copy(a.stream, a.embedding_norm.values)
    if model.dropout:
        layers.dropout(a.stream, a.stream, model.dropout, batch.dropout_seeds, 0, False)

    for layer in range(shape.layers):
        block, saved = weights.blocks[layer], work.blocks[layer]

        layers.rmsnorm(saved.attention_norm, a.stream)
        layers.linear(saved.qkv, saved.attention_norm.values, block.qkv, False, work.linear)
        multi_head_attention(saved.attention, saved.qkv, shape, batch, work, cache, layer)
        add_branch(a.stream, saved.attention, block.attention_out, model, batch, work, 2 * layer + 1)

        layers.rmsnorm(saved.mlp_norm, a.stream)
        layers.linear(saved.hidden, saved.mlp_norm.values, block.mlp_in, False, work.linear)
        layers.relu(saved.hidden, shape.architecture.squared_relu)
        add_branch(a.stream, saved.hidden, block.mlp_out, model, batch, work, 2 * layer + 2)

    if shape.architecture.final_norm:
        layers.rmsnorm(a.final_norm, a.stream)


def loss(model: Model, batch: Batch, work: Workspace) -> float:
    """The cross-entropy, summed over the rows. In the workspace, `probabilities` overwrite the `logits`."""
    forward(model, batch, work, KVCache(work.probabilities, 0))
    return layers.cross_entropy(work.activations.logits, batch.targets)


def backward(d_weights: Weights, add: bool, model: Model, batch: Batch, work: Workspace) -> None:
    """`loss`, line by line from its end. Adds its gradient to `d_weights` if `add`, else overwrites."""
    shape, weights, a = model.shape, model.weights, work.activations

    d_logits = layers.cross_entropy_backward(a.probabilities, batch.targets)
    head_in = head_input(shape, work)
    layers.linear_backward(a.d_head_input, d_weights.head, d_logits, head_in, weights.head, add, work.linear)
    backward_from_head(d_weights, add, model, batch, work)


def backward_from_head(d_weights: Weights, add: bool, model: Model, batch: Batch, work: Workspace) -> None:
    """The backward pass of `forward_to_head`, from the workspace's `d_head_input`."""
    shape, weights, a = model.shape, model.weights, work.activations

    if shape.architecture.final_norm:
        layers.clear(a.d_stream)
        layers.rmsnorm_backward(a.d_stream, a.d_head_input, a.final_norm)
    else:
        layers.copy(a.d_stream, a.d_head_input)
    announce(work.stages_done, 1)

    for layer in range(shape.layers - 1, -1, -1):
        block, d_block, saved = weights.blocks[layer], d_weights.blocks[layer], work.blocks[layer]

        add_branch_backward(
            a.d_hidden, d_block.mlp_out, a.d_stream, saved.hidden, block.mlp_out,
            add, model, batch, work, 2 * layer + 2,
        )  # fmt: skip
        d_preactivation = layers.relu_backward(a.d_hidden, saved.hidden, shape.architecture.squared_relu)
        layers.linear_backward(
            a.d_mlp_norm,
            d_block.mlp_in,
            d_preactivation,
            saved.mlp_norm.values,
            block.mlp_in,
            add,
            work.linear,
        )
        layers.rmsnorm_backward(a.d_stream, a.d_mlp_norm, saved.mlp_norm)

        add_branch_backward(
            a.d_attention, d_block.attention_out, a.d_stream, saved.attention, block.attention_out,
            add, model, batch, work, 2 * layer + 1,
        )  # fmt: skip
        multi_head_attention_backward(a.d_qkv, a.d_attention, saved.qkv, shape, batch, work, layer)
        layers.linear_backward(
            a.d_attention_norm, d_block.qkv, a.d_qkv, saved.attention_norm.values, block.qkv, add, work.linear
        )
        layers.rmsnorm_backward(a.d_stream, a.d_attention_norm, saved.attention_norm)
        announce(work.stages_done, 1 + shape.layers - layer)

    if model.dropout:
        layers.dropout_backward(a.d_stream, a.d_stream, model.dropout, batch.dropout_seeds, 0)
    d_embedding = a.d_stream
    if shape.architecture.embedding_norm:
        d_embedding = a.d_embedding
        layers.clear(d_embedding)
        layers.rmsnorm_backward(d_embedding, a.d_stream, a.embedding_norm)
    if shape.architecture.learned_positions:
        layers.embed_backward(d_weights.positions, d_embedding, batch.positions, add)
    layers.embed_backward(d_weights.tokens, d_embedding, batch.tokens, add)


def final_stage(name: str, shape: Shape) -> int:
    """The stage of `backward` that completes a matrix's gradient. From then on, a cluster may send it."""
    if name.startswith("blocks."):
        return 1 + shape.layers - int(name.split(".")[1])
    return 1 if name == "head" else shape.layers + 2


def head_input(shape: Shape, work: Workspace) -> Matrix:
    return work.activations.final_norm.values if shape.architecture.final_norm else work.activations.stream


def add_branch(
    stream: Matrix, x: Matrix, w: Matrix, model: Model, batch: Batch, work: Workspace, site: int
) -> None:
    """The residual connection: stream += dropout(x w). Each `site` has dropout masks of its own."""
    if model.dropout:
        layers.linear(work.activations.branch, x, w, False, work.linear)
        layers.dropout(stream, work.activations.branch, model.dropout, batch.dropout_seeds, site, True)
    else:
        layers.linear(stream, x, w, True, work.linear)


def add_branch_backward(
    d_x: Matrix, d_w: Matrix, d_stream: Matrix, x: Matrix, w: Matrix,
    add: bool, model: Model, batch: Batch, work: Workspace, site: int,
) -> None:  # fmt: skip
    """Overwrite `d_x`. A sum passes its gradient on to both terms, so `d_stream` stays as it is."""
    d_branch = d_stream
    if model.dropout:
        d_branch = work.activations.d_branch
        layers.dropout_backward(d_branch, d_stream, model.dropout, batch.dropout_seeds, site)
    layers.linear_backward(d_x, d_w, d_branch, x, w, add, work.linear)
