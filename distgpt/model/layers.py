"""The layers that treat each token by itself, each with its backward pass beside it."""

import math
from typing import NamedTuple

from distgpt.model.matrix import Floats, Integers, Matrix, row, transposed
from distgpt.model.primitives import Arithmetic, exp, larger, matmul, real, root
from distgpt.model.rng import SPAN, fold_in, scramble

EPSILON = 1e-5


class Normed(NamedTuple):
    """RMSNorm's result, and the factor by which it multiplied each row."""

    values: Matrix
    scales: Floats


def clear(out: Matrix) -> None:
    for i in range(out.rows):
        result = row(out, i)
        for j in range(out.cols):
            result[j] = real(0)


def copy(out: Matrix, x: Matrix) -> None:
    """Overwrite `out`, which may be transposed."""
    for i in range(x.rows):
        values = row(x, i)
        for j in range(x.cols):
            out.data[i * out.row_stride + j * out.col_stride] = values[j]


def embed(out: Matrix, table: Matrix, ids: Integers) -> None:
    """out[i] += table[ids[i]]"""
    for i in range(out.rows):
        result, entry = row(out, i), row(table, ids[i])
        for j in range(out.cols):
            result[j] += entry[j]


def embed_backward(d_table: Matrix, d_out: Matrix, ids: Integers, accumulate: bool) -> None:
    """d_table[ids[i]] += d_out[i], starting from zero unless `accumulate`."""
    if not accumulate:
        clear(d_table)
    for i in range(d_out.rows):
        d_entry, d_result = row(d_table, ids[i]), row(d_out, i)
        for j in range(d_out.cols):
            d_entry[j] += d_result[j]


def linear(y: Matrix, x: Matrix, w: Matrix, accumulate: bool, arithmetic: Arithmetic) -> None:
    """y = x w, or y += x w if `accumulate`."""
    matmul(y, x, w, accumulate, arithmetic)


def linear_backward(
    d_x: Matrix, d_w: Matrix, d_y: Matrix, x: Matrix, w: Matrix, accumulate: bool, arithmetic: Arithmetic
) -> None:
    """Overwrites d_x = d_y w^T. Adds x^T d_y to d_w if `accumulate`, else overwrites."""
    matmul(d_w, transposed(x), d_y, accumulate, arithmetic)
    matmul(d_x, d_y, transposed(w), False, arithmetic)


def rmsnorm(out: Normed, x: Matrix) -> None:
    """Overwrite each row with x / sqrt(mean(x^2) + EPSILON)."""
    for i in range(x.rows):
        values, squares = row(x, i), real(0)
        for j in range(x.cols):
            squares += values[j] * values[j]
        scale = real(1) / math.sqrt(squares / real(x.cols) + real(EPSILON))
        out.scales[i] = scale
        result = row(out.values, i)
        for j in range(x.cols):
            result[j] = values[j] * scale


def rmsnorm_backward(d_x: Matrix, d_y: Matrix, y: Normed) -> None:
    """d_x += scale * (d_y - y * mean(d_y * y)): the part of d_y along y changes nothing."""
    for i in range(d_x.rows):
        d_values, d_result, result = row(d_x, i), row(d_y, i), row(y.values, i)
        along = real(0)
        for j in range(d_x.cols):
            along += d_result[j] * result[j]
        along /= real(d_x.cols)
        scale = y.scales[i]
        for j in range(d_x.cols):
            d_values[j] += scale * (d_result[j] - result[j] * along)


def relu(x: Matrix, squared: bool) -> None:
    """In place: max(x, 0), or its square."""
    for i in range(x.rows):
        values = row(x, i)
        for j in range(x.cols):
            positive = larger(values[j], real(0))
            values[j] = positive * positive if squared else positive


def relu_backward(d_y: Matrix, y: Matrix, squared: bool) -> Matrix:
    """In place, from d_y to d_x. Where y is above zero the slope is 1, or if squared 2x = 2 sqrt(y)."""
    for i in range(y.rows):
        gradient, result = row(d_y, i), row(y, i)
        for j in range(y.cols):
            slope = real(2) * root(result[j]) if squared else real(1)
            gradient[j] *= slope if result[j] > real(0) else real(0)
    return d_y


def dropout(out: Matrix, x: Matrix, rate: float, seeds: Integers, site: int, accumulate: bool) -> None:
    """out = x with a share `rate` of zeros, and the rest scaled to keep the mean. Adds if `accumulate`.

    The mask is a hash of each row's seed and the `site` in the model, so it need not be saved.
    """
    threshold, scale = int(rate * SPAN), real(1 / (1 - rate))
    for i in range(x.rows):
        result, values, key = row(out, i), row(x, i), fold_in(seeds[i], site)
        for j in range(x.cols):
            kept = values[j] * (scale if scramble(key + j) >= threshold else real(0))
            result[j] = result[j] + kept if accumulate else kept


def dropout_backward(d_x: Matrix, d_out: Matrix, rate: float, seeds: Integers, site: int) -> None:
    """Overwrite d_x with d_out through the same mask."""
    dropout(d_x, d_out, rate, seeds, site, False)


def softmax_row(x: Floats, count: int, scale: float) -> float:
    """In place: x = exp(scale * x) / total. Returns log(total)."""
    maximum = real(-math.inf)
    for j in range(count):
        maximum = larger(x[j], maximum)
    total = real(0)
    for j in range(count):
        weight = exp((x[j] - maximum) * scale)  # Subtracting the maximum prevents overflow.
        x[j] = weight
        total += weight
    inverse = real(1) / total
    for j in range(count):
        x[j] *= inverse
    return maximum * scale + math.log(total)


def cross_entropy(logits: Matrix, targets: Integers) -> float:
    """The sum over rows of -log softmax(logits)[target]. Overwrites the logits with those probabilities."""
    loss = 0.0
    for i in range(logits.rows):
        values = row(logits, i)
        target_logit = values[targets[i]]
        loss += softmax_row(values, logits.cols, real(1)) - target_logit
    return loss


def cross_entropy_backward(probabilities: Matrix, targets: Integers) -> Matrix:
    """In place, to the logits' gradient: the probabilities, minus one at the target."""
    for i in range(probabilities.rows):
        row(probabilities, i)[targets[i]] -= real(1)
    return probabilities
