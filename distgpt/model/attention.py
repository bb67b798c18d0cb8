"""Causal self-attention for one head: the only place where tokens see each other.

    scores = Q K^T
    probabilities = softmax(causal_mask(scores) / sqrt(head size))
    out = probabilities V

There may be fewer queries than keys. The queries then belong to the last tokens.
"""

import math
from typing import NamedTuple

from distgpt.model.layers import softmax_row
from distgpt.model.matrix import Matrix, row, transposed
from distgpt.model.primitives import Arithmetic, matmul, real


class Head(NamedTuple):
    queries: Matrix
    keys: Matrix
    values: Matrix


def attention(out: Matrix, probabilities: Matrix, head: Head, arithmetic: Arithmetic) -> None:
    """Overwrite `out`, and `probabilities`, which has a row for each query and a column for each key."""
    attention_probabilities(probabilities, head, arithmetic)
    weighted_sum(out, probabilities, head.values, arithmetic)


def attention_probabilities(out: Matrix, head: Head, arithmetic: Arithmetic) -> Matrix:
    scores = attention_scores(out, head, arithmetic)
    masked_scores = causal_mask(scores)
    return softmax(masked_scores, real(1 / math.sqrt(head.keys.cols)))


def attention_backward(
    d_head: Head, d_probabilities: Matrix, d_out: Matrix, probabilities: Matrix, head: Head,
    accumulate: bool, arithmetic: Arithmetic,
) -> None:  # fmt: skip
    """Overwrite the queries' gradient. Add to the keys' and values' if `accumulate`, else overwrite."""
    weighted_sum_backward(
        d_probabilities, d_head.values, d_out, probabilities, head.values, accumulate, arithmetic
    )
    d_masked_scores = softmax_backward(d_probabilities, probabilities, real(1 / math.sqrt(head.keys.cols)))
    d_scores = causal_mask_backward(d_masked_scores)
    attention_scores_backward(d_head, d_scores, head, accumulate, arithmetic)


def attention_scores(out: Matrix, head: Head, arithmetic: Arithmetic) -> Matrix:
    """out = Q K^T"""
    matmul(out, head.queries, transposed(head.keys), False, arithmetic)
    return out


def attention_scores_backward(
    d_head: Head, d_scores: Matrix, head: Head, accumulate: bool, arithmetic: Arithmetic
) -> None:
    """d_Q = d_scores K, and d_K = d_scores^T Q"""
    matmul(d_head.queries, d_scores, head.keys, False, arithmetic)
    matmul(d_head.keys, transposed(d_scores), head.queries, accumulate, arithmetic)


def causal_mask(scores: Matrix) -> Matrix:
    """In place: a query sees the keys up to its own token. The later ones score minus infinity."""
    first = scores.cols - scores.rows  # the first query's own key
    for i in range(scores.rows):
        values = row(scores, i)
        for j in range(first, scores.cols):
            values[j] += real(0) if j <= first + i else real(-math.inf)
    return scores


def causal_mask_backward(d_masked_scores: Matrix) -> Matrix:
    """A masked score has no gradient. Its probability is zero, so `softmax_backward` has already put zero."""
    return d_masked_scores


def softmax(scores: Matrix, scale: float) -> Matrix:
    """In place, for each row: exp(scale * scores) / their sum."""
    for i in range(scores.rows):
        softmax_row(row(scores, i), scores.cols, scale)
    return scores


def softmax_backward(d_p: Matrix, p: Matrix, scale: float) -> Matrix:
    """In place, from d_p to the scores' gradient: scale * p * (d_p - sum(p * d_p))."""
    for i in range(p.rows):
        gradient, probabilities = row(d_p, i), row(p, i)
        mean = real(0)
        for j in range(p.cols):
            mean += probabilities[j] * gradient[j]
        for j in range(p.cols):
            gradient[j] = scale * probabilities[j] * (gradient[j] - mean)
    return d_p


def weighted_sum(out: Matrix, p: Matrix, values: Matrix, arithmetic: Arithmetic) -> None:
    """out = p V"""
    matmul(out, p, values, False, arithmetic)


def weighted_sum_backward(
    d_p: Matrix, d_values: Matrix, d_out: Matrix, p: Matrix, values: Matrix, accumulate: bool,
    arithmetic: Arithmetic,
) -> None:  # fmt: skip
    """d_V = p^T d_out, and d_p = d_out V^T"""
    matmul(d_values, transposed(p), d_out, accumulate, arithmetic)
    matmul(d_p, d_out, transposed(values), False, arithmetic)
