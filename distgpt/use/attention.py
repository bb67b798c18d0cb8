"""The attention probabilities that the model's own forward pass leaves in its workspace."""

from dataclasses import dataclass

from distgpt.engine.engines import Engine, empty_batch
from distgpt.model.attention import band_of, band_size, head_of
from distgpt.model.cache import Cache
from distgpt.model.gpt import Model, forward
from distgpt.model.matrix import row
from distgpt.model.workspace import Plan, aligned_rows, maps_of, saved_of, workspace_size
from distgpt.training.machine import require_memory

BYTES_A_PROBABILITY = 32  # as a Python float in a list
VISIBLE = {" ": "·", "\n": "↵", "\t": "→", "<BOS>": "^"}

Map = list[list[float]]  # [query][key]


@dataclass(frozen=True)
class Attention:
    tokens: list[str]
    attention: list[list[Map]]  # [layer][head][query][key]

    @property
    def labels(self) -> list[str]:
        """One character that can be seen, for each token."""
        return [VISIBLE.get(token, token if token.isprintable() else "\ufffd") for token in self.tokens]


def attention_maps(engine: Engine, model: Model, tokens: list[int]) -> list[list[Map]]:
    shape, count = model.shape, len(tokens)
    plan = Plan(aligned_rows(count), keeps_layers=True, keeps_maps=True)
    results = BYTES_A_PROBABILITY * shape.layers * shape.heads * count * count
    require_memory(4 * workspace_size(shape, plan) + results, "Use a shorter --prompt.")
    work, batch = engine.workspace(shape, plan), empty_batch(plan.rows)
    for position, token in enumerate(tokens):
        batch.tokens[position], batch.positions[position] = token, position
    with engine.one_thread():
        engine[forward](model, batch._replace(rows=count), work, Cache(work.memory, 0))

    def read(layer: int, number: int) -> Map:
        head = head_of(saved_of(work, shape, count, layer).qkv, shape.heads, number)
        maps = maps_of(work, shape, layer, number, 0)
        bands = (band_of(maps, head, first) for first in range(0, count, band_size(count)))
        return [[*row(band, i), *[0.0] * (count - band.cols)] for band in bands for i in range(band.rows)]

    return [[read(layer, number) for number in range(shape.heads)] for layer in range(shape.layers)]
