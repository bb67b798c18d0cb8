"""A counter-based random number generator: each number is a hash of a key, and there is no state.

A window's start and its dropout masks follow from (seed, step, window), so it does not matter which
worker draws them, or how often, and a checkpoint has no generator to save.
"""

import math

SPAN = 1 << 32

# One of these is folded into the seed first, so that no two uses share their random numbers.
FOR_WEIGHTS, FOR_STARTS, FOR_DROPOUT, FOR_SAMPLES, FOR_WIRE, FOR_NEGATIVES = range(6)


def scramble(x: int) -> int:
    """Shuffle the integers below SPAN, so that each input bit flips about half of the output bits."""
    x &= SPAN - 1
    x = (x ^ (x >> 16)) * 0x21F0AAAD & (SPAN - 1)
    x = (x ^ (x >> 15)) * 0x735A2D97 & (SPAN - 1)
    return x ^ (x >> 15)


def fold_in(key: int, counter: int) -> int:
    """A new key, unrelated to those of other keys or counters."""
    return scramble(scramble(key + 0x3C6EF372) ^ scramble(counter + 0x1B873593) * 3)


def uniform(key: int) -> float:
    """Between 0 and 1, and neither of them."""
    return (key + 0.5) / SPAN


def normal(key: int) -> float:
    """Mean 0 and deviation 1, by the Box-Muller transform."""
    return math.sqrt(-2 * math.log(uniform(fold_in(key, 0)))) * math.cos(
        2 * math.pi * uniform(fold_in(key, 1))
    )


def random_below(key: int, limit: int) -> int:
    """An integer from 0 to `limit` - 1. It takes 62 bits, as a corpus may be longer than SPAN."""
    return (fold_in(key, 0) << 30 ^ fold_in(key, 1)) % limit
