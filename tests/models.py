"""Small random models and batches, for the tests of the mathematics."""

import math
import random

from distgpt.engine.engines import Engine, allocate, empty_batch
from distgpt.model.batch import sequence_length
from distgpt.model.cache import Cache
from distgpt.model.gpt import Gradient, Model, backward, forward, score
from distgpt.model.matrix import row
from distgpt.model.parameters import named_matrices, parameter_count
from distgpt.model.workspace import Plan, common_of

PYTHON = Engine()


def random_model(shape, seed=0, item="f", dropout=0.0):
    """No matrix is zero, as one would hide the gradients of all that comes before it."""
    rng, weights = random.Random(seed), allocate(parameter_count(shape), item)
    for name, m in named_matrices(weights, shape).items():
        deviation = 1 if name in ("tokens", "positions") else m.rows**-0.5
        for i in range(m.rows * m.cols):
            m.data[i] = rng.gauss(0, deviation)
    return Model(shape, weights, dropout)


def random_batch(shape, lengths, seed=0):
    rng, batch = random.Random(seed), empty_batch(sum(lengths))
    places = [(sequence, position) for sequence, length in enumerate(lengths) for position in range(length)]
    for i, place in enumerate(places):
        batch.sequences[i], batch.positions[i] = place
        batch.tokens[i], batch.targets[i] = rng.randrange(shape.vocabulary), rng.randrange(shape.vocabulary)
        batch.keys[i] = rng.getrandbits(32)
    return batch._replace(rows=len(places))


def sequences_of(batch):
    """(tokens, targets) for each."""
    first = 0
    while first < batch.rows:
        stop = first + sequence_length(batch, first)
        yield list(batch.tokens[first:stop]), list(batch.targets[first:stop])
        first = stop


def workspace_for(engine, model, batch, precision="fp32", keeps_maps=True):
    return engine.workspace(model.shape, Plan(batch.rows, True, keeps_maps), precision, model.weights.format)


def loss_and_gradient(engine, model, batch, precision="fp32", keeps_maps=True):
    work = workspace_for(engine, model, batch, precision, keeps_maps)
    gradient = allocate(len(model.weights), model.weights.format)
    for buffer in (gradient, work.memory):  # Nothing may count on finding zeros.
        buffer.cast("B")[:] = b"\xff" * buffer.nbytes
    loss = engine[score](model, batch, work)
    engine[backward](Gradient(gradient, False), model, batch, work)
    return loss, gradient


def logits_of(engine, model, batch, work=None):
    work = work or workspace_for(engine, model, batch)
    engine[forward](model, batch, work, Cache(work.memory, 0))
    logits = common_of(work, model.shape, batch.rows).logits
    return [list(row(logits, i)) for i in range(batch.rows)]


def distance(values, expected):
    """Relative to the expected vector's length."""
    return math.dist(values, expected) / math.hypot(*expected)
