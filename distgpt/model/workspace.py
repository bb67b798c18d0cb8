"""Where a forward pass keeps its activations, and a backward pass its gradients: all in one buffer."""

from typing import NamedTuple

from distgpt.model.attention import Maps, band_size
from distgpt.model.layers import Normed
from distgpt.model.matrix import Floats, Matrix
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


def aligned_rows(rows: int) -> int:
    """The rows to plan for, so that every matrix starts on a cache line."""
    return (rows + 15) // 16 * 16


def workspace_size(shape: Shape, plan: Plan) -> int:
    """The floats in `Workspace.memory`: the common part, each layer's part, and two bands of attention."""
    return layer_start(shape, plan, shape.layers if plan.keeps_layers else 1) + 2 * band_room(shape)


def layer_start(shape: Shape, plan: Plan, layer: int) -> int:
    narrow, wide = row_room(shape.width), row_room(4 * shape.width)
    common = 4 * narrow + wide + row_room(shape.vocabulary) + 1
    saved = 3 * narrow + row_room(3 * shape.width) + wide + 2
    maps = shape.heads * shape.context if plan.keeps_maps else 0
    return plan.rows * (common + layer * (saved + maps))


def row_room(cols: int) -> int:
    """Whole cache lines of 16 floats. With a very round number, a column would crowd into few cache sets."""
    lines = (cols + 15) // 16
    return 16 * (lines if lines % 16 else lines + 1)


def take(memory: Floats, plan: Plan, rows: int, cols: int) -> tuple[Matrix, Floats]:
    """A matrix at the start of `memory`, and the memory after it."""
    return Matrix(memory, rows, cols, row_room(cols), 1), memory[plan.rows * row_room(cols) :]


def band_room(shape: Shape) -> int:
    return band_size(shape.context) * shape.context


def common_of(work: Workspace, shape: Shape, rows: int) -> Common:
    stream, rest = take(work.memory, work.plan, rows, shape.width)
    extra, rest = take(rest, work.plan, rows, shape.width)
    logits, rest = take(rest, work.plan, rows, shape.vocabulary)
    narrow, rest = take(rest, work.plan, rows, shape.width)
    dropped, rest = take(rest, work.plan, rows, shape.width)
    wide, scales = take(rest, work.plan, rows, 4 * shape.width)
    return Common(stream, Normed(extra, scales), logits, narrow, dropped, wide)


def saved_of(work: Workspace, shape: Shape, rows: int, layer: int) -> Saved:
    rest = work.memory[layer_start(shape, work.plan, layer if work.plan.keeps_layers else 0) :]
    attention_in, rest = take(rest, work.plan, rows, shape.width)
    qkv, rest = take(rest, work.plan, rows, 3 * shape.width)
    mixed, rest = take(rest, work.plan, rows, shape.width)
    mlp_in, rest = take(rest, work.plan, rows, shape.width)
    hidden, scales = take(rest, work.plan, rows, 4 * shape.width)
    return Saved(Normed(attention_in, scales), qkv, mixed, Normed(mlp_in, scales[work.plan.rows :]), hidden)


def maps_of(work: Workspace, shape: Shape, layer: int, head: int, first: int) -> Maps:
    """The probabilities of one head, for the sequence that begins at row `first`. They end a layer's part."""
    if not work.plan.keeps_maps:
        return Maps(spare_band(work, shape)[band_room(shape) :], False)
    end = layer_start(shape, work.plan, layer + 1)
    return Maps(work.memory[end - ((shape.heads - head) * work.plan.rows - first) * shape.context :], True)


def spare_band(work: Workspace, shape: Shape) -> Floats:
    return work.memory[workspace_size(shape, work.plan) - 2 * band_room(shape) :]
