"""Helpers for the tests of the mathematics."""

import math

from distgpt.engine.engines import Engine, allocate
from distgpt.model import gpt
from distgpt.model.activations import Capacity
from distgpt.model.initialization import initialize
from distgpt.model.kv_cache import KVCache
from distgpt.model.matrix import row
from distgpt.model.multi_head import sequence_length
from distgpt.model.parameters import ARCHITECTURES, Shape, parameter_count

PYTHON = Engine()


def shape_of(arch, layers, heads, width, context, vocabulary):
    return Shape(ARCHITECTURES[arch], layers, heads, width, context, vocabulary)


def sequences_of(batch):
    """(tokens, targets) for each."""
    first = 0
    while first < batch.rows:
        stop = first + sequence_length(batch, first)
        yield list(batch.tokens[first:stop]), list(batch.targets[first:stop])
        first = stop


def workspace_for(engine, model, batch):
    return engine.workspaces(
        model.shape, Capacity(batch.rows, True, True), "fp32", model.weights.flat.format
    )(batch.rows)


def logits_of(engine, model, batch):
    work = workspace_for(engine, model, batch)
    engine[gpt.forward](model, batch, work, KVCache(work.probabilities, 0))
    return [list(row(work.activations.logits, i)) for i in range(batch.rows)]


def first_weights(engine, shape, seed, std):
    initialize(flat := allocate(parameter_count(shape)), shape, seed, std, engine.__getitem__)
    return flat


def distance(values, expected):
    """Relative to the expected vector's length."""
    return math.dist(values, expected) / math.hypot(*expected)
