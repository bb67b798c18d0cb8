"""Sampled softmax: training on a few of the head's columns. All of them would take most of a step's time.

Each token j is drawn as a negative with a known chance q[j]. A row must tell its target from the negatives,
by softmax(logit - log q). A token that is seldom drawn stands in for the many that were not.
The best weights for that task are the same as for the softmax over all tokens.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distgpt.model import layers
from distgpt.model.activations import Batch, Workspace
from distgpt.model.gpt import Model, head_input
from distgpt.model.matrix import Floats, Integers, Matrix, row, slice_rows
from distgpt.model.parameters import Weights
from distgpt.model.primitives import real

ROWS_PER_DRAW = (
    512  # Rows that share their negatives also share their error, which then does not average out.
)
NEVER = -1e30  # a logit whose probability is zero


class Negatives(NamedTuple):
    """How tokens are drawn, and room for one draw's candidates: the negatives, and the other targets."""

    chances: Floats  # for each token of the vocabulary: q
    phases: Floats  # for each token: a random number between 0 and 1
    columns: Integers  # for each token: its column, or -1 if it is no candidate
    tokens: Integers  # for each column
    corrections: Floats  # for each column: -log q, or NEVER if it was not drawn
    target_columns: Integers  # for each row
    head: Floats  # the candidates' columns of the head
    d_head: Floats


def negative_chances(counts: Sequence[float], wanted: int) -> list[float]:
    """In proportion to the counts, but at most 1. They add up to `wanted`, or are all 1."""
    rest, scale = math.fsum(counts), math.inf
    for certain, count in enumerate(sorted(counts, reverse=True)):
        if count * (wanted - certain) <= rest:
            scale = (wanted - certain) / rest
            break
        rest -= count
    return [min(1, scale * count) for count in counts]


def sampled_head(
    d_weights: Weights,
    add: bool,
    model: Model,
    batch: Batch,
    work: Workspace,
    negatives: Negatives,
    draw: int,
) -> float:
    """The head and the loss, forward and backward. Returns an estimate of the summed cross-entropy.

    It goes between `forward_to_head` and `backward_from_head`. Its draws are the run's from number `draw` on.
    """
    shape, a, loss = model.shape, work.activations, 0.0
    if not add:
        layers.clear(d_weights.head)
    for first in range(0, batch.rows, ROWS_PER_DRAW):
        x, targets = slice_rows(head_input(shape, work), first, ROWS_PER_DRAW), batch.targets[first:]
        count = draw_candidates(negatives, shape.vocabulary, targets, x.rows, draw + first // ROWS_PER_DRAW)
        head, d_head = (
            aligned(negatives.head, shape.width, count),
            aligned(negatives.d_head, shape.width, count),
        )
        logits = aligned(a.logits.data, x.rows, count)

        gather_columns(head, model.weights.head, negatives.tokens)
        layers.linear(logits, x, head, False, work.linear)
        loss += sampled_cross_entropy(logits, targets, negatives)

        d_logits = layers.cross_entropy_backward(logits, negatives.target_columns)
        d_x = slice_rows(a.d_head_input, first, ROWS_PER_DRAW)
        layers.linear_backward(d_x, d_head, d_logits, x, head, False, work.linear)
        gather_columns_backward(d_weights.head, d_head, negatives.tokens)
    return loss


def aligned(data: Floats, rows: int, cols: int) -> Matrix:
    """Each row begins a cache line of 16 floats."""
    return Matrix(data, rows, cols, (cols + 15) // 16 * 16, 1)


def draw_candidates(out: Negatives, vocabulary: int, targets: Integers, rows: int, draw: int) -> int:
    """Overwrite the `columns`, `tokens` and `corrections`. Returns the number of candidates.

    A token is drawn at even intervals of 1 / q draws, which is less noisy than tossing a coin each time.
    """
    count = 0
    for token in range(vocabulary):
        out.columns[token] = -1
        turns = out.phases[token] + draw * out.chances[token]
        if turns - int(turns) < out.chances[token]:
            add_candidate(out, count, token, -math.log(out.chances[token]))
            count += 1
    for i in range(rows):
        if out.columns[targets[i]] < 0:
            add_candidate(out, count, targets[i], NEVER)
            count += 1
    return count


def add_candidate(out: Negatives, column: int, token: int, correction: float) -> None:
    out.columns[token], out.tokens[column], out.corrections[column] = column, token, correction


def gather_columns(out: Matrix, head: Matrix, tokens: Integers) -> None:
    """out[i, j] = head[i, tokens[j]]"""
    for i in range(out.rows):
        result, values = row(out, i), row(head, i)
        for j in range(out.cols):
            result[j] = values[tokens[j]]


def gather_columns_backward(d_head: Matrix, d_out: Matrix, tokens: Integers) -> None:
    """d_head[i, tokens[j]] += d_out[i, j]"""
    for i in range(d_out.rows):
        d_values, d_result = row(d_head, i), row(d_out, i)
        for j in range(d_out.cols):
            d_values[tokens[j]] += d_result[j]


def sampled_cross_entropy(logits: Matrix, targets: Integers, negatives: Negatives) -> float:
    """Overwrite the logits with each row's probabilities, and the `target_columns`.

    Returns an estimate of the summed cross-entropy over all tokens, which is a little too low on average.
    """
    loss = 0.0
    for i in range(logits.rows):
        values, column, chance = row(logits, i), negatives.columns[targets[i]], negatives.chances[targets[i]]
        corrected = values[column] - real(math.log(chance))
        for j in range(logits.cols):
            values[j] += negatives.corrections[j]
        values[column] = corrected  # A target that was not drawn is a candidate in its own row alone.
        sampled_loss = layers.softmax_row(values, logits.cols, real(1)) - corrected
        # The target stands for itself alone, so the estimate takes its correction out again.
        loss += sampled_loss + math.log(values[column] + (1 - values[column]) / chance)
        negatives.target_columns[i] = column
    return loss
