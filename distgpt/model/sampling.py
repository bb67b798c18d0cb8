"""Sampling the next token from its logits, with temperature, top-k and top-p."""

import math
from typing import NamedTuple

from distgpt.model.layers import softmax_row
from distgpt.model.matrix import Floats, Integers, Matrix, row
from distgpt.model.primitives import real
from distgpt.model.rng import fold_in, uniform

NEGLIGIBLE = 1e-30  # as a probability
EQUAL = 1 + 1e-7  # Probabilities within this ratio are a tie in float32.


class SamplingRule(NamedTuple):
    temperature: float  # 0 always takes the likeliest token
    top_k: int  # keep this many of the likeliest; 0 keeps all
    top_p: float  # of those, keep the fewest that together have this share of their probability


def sample_tokens(
    out: Integers, logits: Matrix, banned: int, rule: SamplingRule, keys: Integers, place: int
) -> None:
    """Overwrite out[i] with a token for row i, by draw number `place` of keys[i]. Destroys the logits."""
    for i in range(logits.rows):
        values = row(logits, i)
        values[banned] = real(-math.inf)
        out[i] = sample_token(values, logits.cols, rule, uniform(fold_in(keys[i], place)))


def sample_token(logits: Floats, count: int, rule: SamplingRule, draw: float) -> int:
    """Pick a token, given a uniform random `draw` between 0 and 1. Destroys the logits."""
    if rule.temperature < 1e-6:
        return argmax(logits, count)
    softmax_row(logits, count, real(1 / rule.temperature))
    mass = 1.0
    if 0 < rule.top_k < count:
        mass = keep_likeliest(logits, count, rule.top_k, 2.0)
    if rule.top_p < 1:
        mass = keep_likeliest(logits, count, count, rule.top_p * mass)
    left = draw * mass
    for token in range(count):
        left -= logits[token]
        if left < 0:
            return token
    return argmax(logits, count)  # Rounding left the probabilities a little short of `mass`.


def argmax(values: Floats, count: int) -> int:
    best = 0
    for token in range(1, count):
        if values[token] > values[best]:
            best = token
    return best


def keep_likeliest(probabilities: Floats, count: int, most: int, enough: float) -> float:
    """Zero all but the likeliest: `most` of them, or fewer that sum to `enough`. Returns their sum.

    Instead of sorting, it bisects for the last probability to keep, which lies above `low` and up to `high`.
    """
    low, high, above_low, kept, mass = NEGLIGIBLE, 1.0, count, 0, 0.0
    while above_low - kept > 1 and high > low * EQUAL:
        middle = math.sqrt(low * high)
        threshold, above, their_mass = real(middle), 0, real(0)
        for token in range(count):
            is_above = probabilities[token] > threshold
            above += is_above
            their_mass += probabilities[token] if is_above else real(0)
        if above < most and their_mass < enough:
            high, kept, mass = middle, above, float(their_mass)
        else:
            low, above_low = middle, above
    for token in range(count):
        if probabilities[token] <= real(high):
            if probabilities[token] > real(low) and kept < most and mass < enough:
                kept += 1
                mass += probabilities[token]
            else:
                probabilities[token] = real(0)
    return mass
