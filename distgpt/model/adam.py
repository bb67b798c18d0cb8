"""The optimizer's arithmetic. It works on blocks of the flat buffers, so that workers can share it out."""

from typing import NamedTuple

from distgpt.model.matrix import Floats, Matrix, row
from distgpt.model.primitives import real, root

BLOCK = 4096  # Fixed, because it orders the sum of squares, which must not depend on who adds it up.
EPSILON = 1e-8


class State(NamedTuple):
    """The weights, and Adam's running averages of their gradient and of its square."""

    weights: Floats
    mean: Floats
    square: Floats


class Update(NamedTuple):
    """What the parameter server decided for one step."""

    scale: float  # turns the summed gradient into the clipped mean
    rate: float
    decay: float
    beta1: float
    beta2: float
    number: int  # of this update, counted from 1


def merge(total: Floats, norms: Floats, slots: Matrix, start: int, stop: int) -> None:
    """Overwrite total[start:stop] with the slots' sum, and `norms` with each block's squared norm."""
    for first in range(start, stop, BLOCK):
        result, count = total[first:], min(BLOCK, stop - first)
        squares = real(0)
        for slot in range(slots.rows):
            values, squares = row(slots, slot)[first:], real(0)
            for j in range(count):
                value = result[j] + values[j] if slot else values[j]
                result[j] = value
                squares += value * value
        norms[first // BLOCK] = squares


def adam(new: State, old: State, gradient: Floats, update: Update, start: int, stop: int) -> float:
    """Overwrite new[start:stop] with one step of AdamW. Returns the new weights' sum of squares.

    mean = beta1 mean + (1 - beta1) g
    square = beta2 square + (1 - beta2) g^2
    weight = (1 - rate decay) weight - rate mean / (sqrt(square) + EPSILON)

    Both averages start at zero, so the last line divides each by the share that it has filled so far.
    """
    scale, beta1, beta2 = real(update.scale), real(update.beta1), real(update.beta2)
    rest1, rest2 = real(1 - update.beta1), real(1 - update.beta2)
    rate = real(update.rate / (1 - update.beta1**update.number))
    unbias = real(1 / (1 - update.beta2**update.number))
    keep = real(1 - update.rate * update.decay)
    squares = real(0)
    for j in range(start, stop):
        g = gradient[j] * scale
        mean = beta1 * old.mean[j] + rest1 * g
        square = beta2 * old.square[j] + rest2 * g * g
        weight = keep * old.weights[j] - rate * mean / (root(square * unbias) + real(EPSILON))
        new.weights[j], new.mean[j], new.square[j] = weight, mean, square
        squares += weight * weight
    return squares
