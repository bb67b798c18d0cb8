"""Where a forward pass keeps its activations, and a backward pass its gradients: all in one buffer."""

from typing import NamedTuple

from distgpt.model.attention import Maps, band_size
from distgpt.model.layers import Normed
from distgpt.model.matrix import Floats, Matrix, following, matrix, some_rows
from distgpt.model.parameters import Shape
from distgpt.model.primitives import Arithmetic


class Plan(NamedTuple):
    """What a workspace has room for."""

    rows: int
    keeps_layers: bool  # Backward needs every layer's activations. Otherwise all layers share one set.
    keeps_maps: bool  # If not, backward computes attention's probabilities again.


class Workspace(NamedTuple):
    plan: Plan
    memory: Floats
    turns: Matrix  # for rotary positions
    linear: Arithmetic  # for the blocks' weight matrices
    precise: Arithmetic  # for attention and the head


class Common(NamedTuple):
    """What belongs to no one layer."""

    stream: Matrix  # the residual stream, and on the way back its gradient
    extra: Normed  # the RMSNorm outside the blocks
    logits: Matrix
    narrow: Matrix  # this and the next two hold short-lived values
    dropped: Matrix
    wide: Matrix


class Saved(NamedTuple):
    """What one layer's forward pass leaves for its backward pass."""

    attention_in: Normed
    qkv: Matrix
    mixed: Matrix  # all heads' results, side by side
    mlp_in: Normed
    hidden: Matrix


def workspace_size(shape: Shape, plan: Plan) -> int:
    """The floats in `Workspace.memory`: the common part, each layer's part, and two bands of attention."""
    return layer_start(shape, plan, shape.layers if plan.keeps_layers else 1) + 2 * band_room(shape)


def layer_start(shape: Shape, plan: Plan, layer: int) -> int:
    common = 8 * shape.width + 1 + shape.vocabulary
    saved = 10 * shape.width + 2 + (shape.heads * shape.context if plan.keeps_maps else 0)
    return plan.rows * (common + layer * saved)


def band_room(shape: Shape) -> int:
    return band_size(shape.context) * shape.context


def common_of(work: Workspace, shape: Shape, rows: int) -> Common:
    room, width = work.plan.rows, shape.width
    stream = matrix(work.memory, room, width)
    extra = following(stream, room, width)
    scales = following(extra, room, 1)
    logits = following(scales, room, shape.vocabulary)
    narrow = following(logits, room, width)
    dropped = following(narrow, room, width)
    wide = following(dropped, room, 4 * width)
    return Common(
        some_rows(stream, 0, rows),
        Normed(some_rows(extra, 0, rows), scales.data),
        some_rows(logits, 0, rows),
        some_rows(narrow, 0, rows),
        some_rows(dropped, 0, rows),
        some_rows(wide, 0, rows),
    )


def saved_of(work: Workspace, shape: Shape, rows: int, layer: int) -> Saved:
    room, width = work.plan.rows, shape.width
    start = layer_start(shape, work.plan, layer if work.plan.keeps_layers else 0)
    attention_in = matrix(work.memory[start:], room, width)
    qkv = following(attention_in, room, 3 * width)
    mixed = following(qkv, room, width)
    mlp_in = following(mixed, room, width)
    hidden = following(mlp_in, room, 4 * width)
    scales = following(hidden, 2, room).data
    return Saved(
        Normed(some_rows(attention_in, 0, rows), scales),
        some_rows(qkv, 0, rows),
        some_rows(mixed, 0, rows),
        Normed(some_rows(mlp_in, 0, rows), scales[room:]),
        some_rows(hidden, 0, rows),
    )


def maps_of(work: Workspace, shape: Shape, layer: int, head: int, first: int) -> Maps:
    """The probabilities of one head, for the sequence that begins at row `first`. They end a layer's part."""
    if not work.plan.keeps_maps:
        return Maps(spare_band(work, shape)[band_room(shape) :], False)
    end = layer_start(shape, work.plan, layer + 1)
    return Maps(work.memory[end - ((shape.heads - head) * work.plan.rows - first) * shape.context :], True)


def spare_band(work: Workspace, shape: Shape) -> Floats:
    return work.memory[workspace_size(shape, work.plan) - 2 * band_room(shape) :]
