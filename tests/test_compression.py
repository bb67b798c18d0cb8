"""Gradients as they cross the network."""

import math
import random
from types import SimpleNamespace

import pytest
from models import shape_of

from distgpt.cluster.tiles import Codec, Message, Tile, tiles_of
from distgpt.engine.engines import Engine, allocate
from distgpt.model.matrix import matrix
from distgpt.model.parameters import parameter_count

ROWS, COLS = 9, 37
TILE = Tile(1, 0, ROWS, COLS, COLS)


def gradient(seed):
    """Rows and columns of very different sizes, and one row of zeros, as for a token that did not occur."""
    rng = random.Random(seed)
    rows, cols = [0, *(10 ** rng.uniform(-1, 0) for _ in range(ROWS - 1))], [10**-j for j in range(4)] * COLS
    return [row * col * rng.gauss() for row in rows for col in cols[:COLS]]


def sent(engine, values, bits, step=1):
    """What arrives, and the bytes that it took."""
    total, message = allocate(len(values)), Message(TILE, bits)
    for index, value in enumerate(values):
        total[index] = value
    codec = Codec(engine, SimpleNamespace(wire_bits=bits, seed=1), total, matrix(total, 1, len(total)))
    codec.write(message, TILE, step, 0)
    codec.read(message, TILE, accumulate=False)
    return total.tolist(), len(message.used)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("seed", range(3))
def test_small_columns_keep_as_many_digits_as_large_ones(compiled, bits, seed):
    values = gradient(seed)
    for engine in (compiled, Engine()):
        arrived, size = sent(engine, values, bits)
        assert size == TILE.message_bytes(bits, ROWS - 1) and not any(arrived[:COLS])
        for j in range(COLS):
            assert math.dist(arrived[j::COLS], values[j::COLS]) < 8 / 2**bits * math.hypot(*values[j::COLS])


def test_rounding_repeats_and_averages_out_over_steps(compiled):
    values = gradient(0)
    steps = [sent(compiled, values, 4, step)[0] for step in range(400)]
    assert steps[0] == sent(compiled, values, 4, 0)[0]
    mean = [sum(column) / len(steps) for column in zip(*steps, strict=True)]
    assert math.dist(mean, values) < math.dist(steps[0], values) / 10


@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_arrives_so(compiled, fault):
    values = gradient(0)
    values[100] = fault
    for engine in (compiled, Engine()):
        assert not math.isfinite(sum(sent(engine, values, 8)[0]))


@pytest.mark.parametrize("arch", ["rope", "classic"])
def test_the_tiles_hold_each_parameter_once(arch):
    shape = shape_of(arch, 2, 2, 200, 16, 1031)
    places = [
        t.start + i * t.row_stride + j for t in tiles_of(shape) for i in range(t.rows) for j in range(t.cols)
    ]
    assert sorted(places) == list(range(parameter_count(shape)))
