"""Sampled softmax: training on a few of the head's columns. All of them would take most of a step's time.

Each token j is drawn as a negative by itself, with a known chance q[j]. A row must tell its target from the
negatives, by softmax(logit - log q). A token that is seldom drawn stands in for the many that were not.
The best weights for that task are the same as for the softmax over all tokens.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distgpt.model.layers import clear, softmax_row
from distgpt.model.matrix import Floats, Integers, Matrix, row
from distgpt.model.primitives import real
from distgpt.model.rng import scramble, uniform

NEVER = -1e30  # a logit whose probability is zero
COLUMN_UNIT = 32  # The candidates are padded to a multiple of this, so that few different shapes occur.


class Candidates(NamedTuple):
    """The tokens that one batch's logits are for: first the negatives, then the other targets."""

    chances: Floats  # q, for each token of the vocabulary
    columns: Integers  # for each token of the vocabulary, or -1 if it is no candidate
    tokens: Integers  # for each column
    corrections: Floats  # for each column: -log q, or NEVER if it was not drawn


def negative_chances(counts: Sequence[float], negatives: int) -> list[float]:
    """In proportion to the counts, but at most 1. They add up to `negatives`, or are all 1."""
    rest, scale = math.fsum(counts), math.inf
    for certain, count in enumerate(sorted(counts, reverse=True)):
        if count * (negatives - certain) <= rest:
            scale = (negatives - certain) / rest
            break
        rest -= count
    return [min(1, scale * count) for count in counts]


def draw_candidates(out: Candidates, vocabulary: int, targets: Integers, rows: int, key: int) -> int:
    """Overwrite all of `out` but its chances. Returns the number of columns."""
    count = 0
    for token in range(vocabulary):
        out.columns[token] = -1
        if uniform(scramble(key + token)) < out.chances[token]:
            add_candidate(out, count, token, -math.log(out.chances[token]))
            count += 1
    for i in range(rows):
        if out.columns[targets[i]] < 0:
            add_candidate(out, count, targets[i], NEVER)
            count += 1
    while count % COLUMN_UNIT and count < vocabulary:
        out.tokens[count], out.corrections[count] = 0, NEVER
        count += 1
    return count


def add_candidate(out: Candidates, column: int, token: int, correction: float) -> None:
    out.columns[token], out.tokens[column], out.corrections[column] = column, token, correction


def gather_columns(out: Matrix, head: Matrix, tokens: Integers) -> None:
    """out[i, j] = head[i, tokens[j]]"""
    for i in range(out.rows):
        result, values = row(out, i), row(head, i)
        for j in range(out.cols):
            result[j] = values[tokens[j]]


def gather_columns_backward(d_head: Matrix, d_out: Matrix, tokens: Integers, accumulate: bool) -> None:
    """d_head[i, tokens[j]] += d_out[i, j], starting from zero unless `accumulate`. Then clears `d_out`."""
    if not accumulate:
        clear(d_head)
    for i in range(d_out.rows):
        d_values, d_result = row(d_head, i), row(d_out, i)
        for j in range(d_out.cols):
            d_values[tokens[j]] += d_result[j]
    clear(d_out)


def sampled_cross_entropy(
    logits: Matrix, columns: Integers, targets: Integers, candidates: Candidates
) -> float:
    """Overwrite the logits with each row's probabilities, and `columns` with the column of its target.

    Returns an estimate of the summed cross-entropy over all tokens, which is a little too low on average.
    """
    loss = 0.0
    for i in range(logits.rows):
        values = row(logits, i)
        column, chance = candidates.columns[targets[i]], candidates.chances[targets[i]]
        corrected = values[column] - real(math.log(chance))
        for j in range(logits.cols):
            values[j] += candidates.corrections[j]
        values[column] = corrected  # A target that was not drawn is a candidate in its own row alone.
        sampled_loss = softmax_row(values, logits.cols, real(1)) - corrected
        # The target stands for itself alone, so the estimate takes its correction out again.
        loss += sampled_loss + math.log(values[column] + (1 - values[column]) / chance)
        columns[i] = column
    return loss
