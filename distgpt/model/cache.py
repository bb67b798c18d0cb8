"""The KV cache. Earlier tokens never see later ones, so their keys and values need computing only once."""

from typing import NamedTuple

from distgpt.model.attention import Head
from distgpt.model.layers import copy
from distgpt.model.matrix import Floats, following, matrix, some_rows, transposed
from distgpt.model.parameters import Shape


class Cache(NamedTuple):
    """Room for the keys and values of `sequences` sequences. Training and scoring have room for none."""

    memory: Floats
    sequences: int


def cache_size(shape: Shape, sequences: int) -> int:
    return sequences * shape.layers * 2 * shape.context * shape.width


def remember(cache: Cache, shape: Shape, new: Head, sequence: int, layer: int, head: int, past: int) -> Head:
    """Store a head's new keys and values after `past` earlier ones. Returns the head with all of them."""
    size, count = new.keys.cols, new.keys.rows
    memory = cache.memory[
        ((sequence * shape.layers + layer) * shape.heads + head) * 2 * shape.context * size :
    ]
    values = matrix(memory, shape.context, size)
    keys = transposed(following(values, size, shape.context))  # As the product with the queries reads them.
    copy(some_rows(keys, past, count), new.keys)
    copy(some_rows(values, past, count), new.values)
    return Head(new.queries, some_rows(keys, 0, past + count), some_rows(values, 0, past + count))
