"""The KV cache. Earlier tokens never see later ones, so their keys and values need computing only once."""

from typing import NamedTuple

from distgpt.model.attention import Head
from distgpt.model.layers import copy
from distgpt.model.matrix import Floats, matrix, slice_rows, transposed
from distgpt.model.parameters import Shape


class KVCache(NamedTuple):
    """Memory for the keys and values of `sequences` sequences. Training and scoring have 0."""

    memory: Floats
    sequences: int


def kv_cache_size(shape: Shape, sequences: int) -> int:
    return sequences * shape.layers * 2 * shape.context * shape.width


def append_to_kv_cache(
    cache: KVCache, shape: Shape, new: Head, sequence: int, layer: int, h: int, past: int
) -> Head:
    """Store a head's new keys and values after `past` earlier ones. Returns the head with all of them."""
    size, count = new.keys.cols, new.keys.rows
    start = ((sequence * shape.layers + layer) * shape.heads + h) * 2 * shape.context * size
    values = matrix(cache.memory[start:], shape.context, size)
    # The keys are stored transposed, which is how Q K^T reads them.
    keys = transposed(matrix(cache.memory[start + shape.context * size :], size, shape.context))
    copy(slice_rows(keys, past, count), new.keys)
    copy(slice_rows(values, past, count), new.values)
    return Head(new.queries, slice_rows(keys, 0, past + count), slice_rows(values, 0, past + count))
