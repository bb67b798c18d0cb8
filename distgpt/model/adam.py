"""The optimizer's arithmetic. It works on blocks of the flat buffers, so that workers can share it out."""

from typing import NamedTuple

from distgpt.model.matrix import Floats, Matrix, row, some_cols
from distgpt.model.primitives import real, root

BLOCK = 4096  # Fixed, because it orders the sum of squares, which must not depend on who adds it up.
EPSILON = 1e-8


class State(NamedTuple):
    """The weights, and Adam's running averages of their gradient and of its square."""

    weights: Floats
    mean: Floats
    square: Floats


class Decision(NamedTuple):
    """What the parameter server decided for one step."""

    scale: float  # turns the summed gradient into the clipped mean
    rate: float
    decay: float
    beta1: float
    beta2: float
    number: int  # of this update, counted from 1
    embeddings: int  # So many parameters at the start have a rate of their own, and no decay.
    embedding_rate: float


def merge(total: Floats, norms: Floats, slots: Matrix, start: int, stop: int) -> None:
    """Overwrite total[start:stop] with the slots' sum, and `norms` with each block's squared norm."""
    for first in range(start, stop, BLOCK):
        norms[first // BLOCK] = add_up(total[first:], some_cols(slots, first, BLOCK))


def merge_and_update(
    new: State,
    norms: Floats,
    old: State,
    slots: Matrix,
    decision: Decision,
    spare: Floats,
    start: int,
    stop: int,
) -> float:
    """`merge` and `adam`, with each block's sum only ever in `spare`. Returns what `adam` does."""
    squares = 0.0
    for first in range(start, stop, BLOCK):
        norms[first // BLOCK] = add_up(spare, some_cols(slots, first, BLOCK))
        end = min(first + BLOCK, stop)
        border = min(max(first, decision.embeddings), end)
        squares += adam(new, old, spare, decision, first, border)
        squares += adam(new, old, spare[border - first :], decision, border, end)
    return squares


def add_up(out: Floats, slots: Matrix) -> float:
    """Overwrite `out` with the sum of the rows, in their order. Returns its squared norm."""
    squares = real(0)
    for slot in range(slots.rows):
        values, squares = row(slots, slot), real(0)
        for j in range(slots.cols):
            value = out[j] + values[j] if slot else values[j]
            out[j] = value
            squares += value * value
    return squares


def adam(new: State, old: State, gradient: Floats, decision: Decision, start: int, stop: int) -> float:
    """Overwrite new[start:stop] with one step of AdamW. Returns the new weights' sum of squares.

    mean = beta1 mean + (1 - beta1) g
    square = beta2 square + (1 - beta2) g^2
    weight = (1 - rate decay) weight - rate mean / (sqrt(square) + EPSILON)

    Both averages start at zero, so the last line divides each by the share that it has filled so far.
    """
    is_embedding = start < decision.embeddings
    rate = decision.embedding_rate if is_embedding else decision.rate
    keep = real(1 if is_embedding else 1 - rate * decision.decay)
    scale, beta1, beta2 = real(decision.scale), real(decision.beta1), real(decision.beta2)
    rest1, rest2 = real(1 - decision.beta1), real(1 - decision.beta2)
    stride = real(rate / (1 - decision.beta1**decision.number))
    unbias = real(1 / (1 - decision.beta2**decision.number))
    squares = real(0)
    for j in range(start, stop):
        g = gradient[j - start] * scale
        mean = beta1 * old.mean[j] + rest1 * g
        square = beta2 * old.square[j] + rest2 * g * g
        weight = keep * old.weights[j] - stride * mean / (root(square * unbias) + real(EPSILON))
        new.weights[j], new.mean[j], new.square[j] = weight, mean, square
        squares += weight * weight
    return squares
