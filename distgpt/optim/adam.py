"""AdamW, and the sum of the shards' gradients. Both go by chunks of the buffers, which workers share out."""

import math
from typing import NamedTuple

from distgpt.model.matrix import Floats, Matrix, matrix, row, slice_cols
from distgpt.model.primitives import real

CHUNK = 4096  # Fixed, because it orders the sum of squares, which must not depend on who adds it up.
EPSILON = 1e-8


class State(NamedTuple):
    """The weights, and Adam's moments: the running averages of the gradient and of its square."""

    weights: Floats
    first_moment: Floats
    second_moment: Floats


class Hyperparameters(NamedTuple):
    """Of one update."""

    gradient_scale: float  # turns the summed gradient into the clipped mean
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    step_count: int  # Adam's own, from 1
    embeddings: int  # So many parameters at the buffer's start have the rate and the decay below.
    embedding_lr: float
    embedding_decay: float = 0.0


def adam(new: State, old: State, gradient: Floats, h: Hyperparameters, start: int, stop: int) -> None:
    """Overwrite new[start:stop] with one step of AdamW.

    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    weight = (1 - lr weight_decay) weight - lr m / (sqrt(v) + EPSILON)

    Both moments start at zero, so the last line divides each by its bias correction, 1 - beta^step_count.
    """
    is_embedding = start < h.embeddings
    lr = h.embedding_lr if is_embedding else h.lr
    decay_factor = real(1 - lr * (h.embedding_decay if is_embedding else h.weight_decay))
    scale, beta1, beta2 = real(h.gradient_scale), real(h.beta1), real(h.beta2)
    one_minus_beta1, one_minus_beta2 = real(1 - h.beta1), real(1 - h.beta2)
    step_size = real(lr / (1 - h.beta1**h.step_count))
    v_correction = real(1 / (1 - h.beta2**h.step_count))
    for j in range(start, stop):
        g = gradient[j - start] * scale
        m = beta1 * old.first_moment[j] + one_minus_beta1 * g
        v = beta2 * old.second_moment[j] + one_minus_beta2 * g * g
        weight = decay_factor * old.weights[j] - step_size * m / (math.sqrt(v * v_correction) + real(EPSILON))
        new.weights[j], new.first_moment[j], new.second_moment[j] = weight, m, v


def sum_gradients(total: Floats, norms: Floats, gradients: Matrix, start: int, stop: int) -> None:
    """Overwrite total[start:stop] with the sum of the rows, and `norms` with each chunk's squared norm."""
    for first in range(start, stop, CHUNK):
        norms[first // CHUNK] = sum_rows(total[first:], slice_cols(gradients, first, CHUNK))


def sum_and_update(
    new: State, norms: Floats, old: State, gradients: Matrix, h: Hyperparameters, chunk_sum: Floats,
    start: int, stop: int,
) -> float:  # fmt: skip
    """`sum_gradients` and `adam` in one pass over memory. Returns the new weights' sum of squares."""
    squares = 0.0
    for first in range(start, stop, CHUNK):
        norms[first // CHUNK] = sum_rows(chunk_sum, slice_cols(gradients, first, CHUNK))
        end = min(first + CHUNK, stop)
        embeddings_end = min(max(first, h.embeddings), end)
        adam(new, old, chunk_sum, h, first, embeddings_end)
        adam(new, old, chunk_sum[embeddings_end - first :], h, embeddings_end, end)
        squares += sum_rows(chunk_sum, matrix(new.weights[first:], 1, end - first))
    return squares


def sum_rows(out: Floats, m: Matrix) -> float:
    """Overwrite `out` with the sum of the rows, in their order. Returns its squared norm."""
    squares = real(0)
    for i in range(m.rows):
        values, squares = row(m, i), real(0)
        for j in range(m.cols):
            value = out[j] + values[j] if i else values[j]
            out[j] = value
            squares += value * value
    return squares
