"""What the model's code computes on a fixed input. A checkpoint records that, to notice a changed model."""

import math
from functools import cache
from itertools import accumulate

from distgpt.engine.engines import Engine, allocate, empty_batch
from distgpt.model import gpt
from distgpt.model.activations import Batch, Capacity
from distgpt.model.kv_cache import KVCache
from distgpt.model.matrix import row
from distgpt.model.parameters import ARCHITECTURES, Shape, each_matrix, parameter_count, weights_in
from distgpt.model.rng import SPAN, fold_in, normal

LENGTH = 260  # Long enough to notice a change in how far attention reaches.
ROWS = (0, 1, 2, 9, 70, LENGTH - 1, LENGTH, LENGTH + 2)  # The last two are of a second sequence.
TOLERANCE = 1e-4  # Engines and CPUs differ by about a hundredth of this.

# The probe of the model as it was released. A checkpoint that has no record is taken to have this one.
# For `rope`, it is also what transformers and llama.cpp compute from an export.
RELEASED: dict[str, tuple[float, ...]] = {
    "rope": (
        -1.65134, -2.698664, 0.523306, -0.401626, -0.160702, -0.995543, 1.548988, 1.02655, 0.926483,
        -1.143548, 0.950857, 0.019721, 0.015311, -1.160547, 1.702669, 1.541641, -1.993137, -2.833452,
        0.858966, 1.027381, -0.301719, -1.555577, 0.696821, 1.013396, -1.65134, -2.698664, 0.523306,
        -0.401626, 0.400997, -0.131294, 0.142984, -0.815387,
    ),
    "classic": (
        3.138219, 0.515572, -2.152434, -3.956744, 0.382471, -0.52441, 0.855742, 2.024702, 4.368362,
        0.122434, 2.125456, 0.092114, 1.300067, 0.160501, -0.097873, 0.768878, 1.353808, -2.151819,
        1.770299, 0.222418, -2.872854, -5.165844, 0.879782, 0.80464, 3.138219, 0.515572, -2.152434,
        -3.956744, 3.429362, 0.591424, 1.309803, 0.152094,
    ),
}  # fmt: skip


def random_model(shape: Shape, seed: int = 0, item: str = "f", dropout: float = 0.0) -> gpt.Model:
    """No matrix is zero, as one would hide all that comes before it."""
    flat = allocate(parameter_count(shape), item)
    for number, (_, parameter, m) in enumerate(each_matrix(flat, shape)):
        for i in range(m.rows * m.cols):
            m.data[i] = normal(fold_in(fold_in(seed, number), i)) / (
                1 if parameter.is_embedding else m.rows**0.5
            )
    return gpt.Model(shape, weights_in(flat, shape), dropout)


def random_batch(shape: Shape, lengths: list[int], seed: int = 0) -> Batch:
    """With a sequence of each length."""
    batch = empty_batch(sum(lengths))
    for sequence, (length, stop) in enumerate(zip(lengths, accumulate(lengths), strict=True)):
        for position, i in enumerate(range(stop - length, stop)):
            batch.sequences[i], batch.positions[i] = sequence, position
            batch.tokens[i], batch.targets[i], batch.dropout_seeds[i] = (
                fold_in(fold_in(seed, use), i) % limit
                for use, limit in enumerate((shape.vocabulary, shape.vocabulary, SPAN))
            )
    return batch._replace(rows=sum(lengths))


def probe_input(arch: str) -> tuple[gpt.Model, Batch]:
    shape = Shape(ARCHITECTURES[arch], layers=3, heads=2, width=8, context=LENGTH, vocabulary=4)
    model, batch = random_model(shape), random_batch(shape, [LENGTH, 3])
    for table, i in ((model.weights.tokens, batch.tokens[0]), (model.weights.positions, 0)):
        for j in range(shape.width * bool(table.rows)):
            row(table, i)[j] *= 0.003  # So small that RMSNorm's epsilon matters.
    return model, batch


def probe(arch: str, engine: Engine) -> tuple[float, ...]:
    """Some logits of a small model with fixed weights."""
    model, batch = probe_input(arch)
    work = engine.workspaces(model.shape, Capacity(batch.rows, False, False))(batch.rows)
    engine[gpt.forward](model, batch, work, KVCache(work.probabilities, 0))
    return tuple(round(logit, 6) for i in ROWS for logit in row(work.activations.logits, i))


@cache
def interpreted_probe(arch: str) -> tuple[float, ...]:
    return probe(arch, Engine())


def agree(a: tuple[float, ...], b: tuple[float, ...]) -> bool:
    return len(a) == len(b) and math.dist(a, b) <= TOLERANCE * math.hypot(*b)
