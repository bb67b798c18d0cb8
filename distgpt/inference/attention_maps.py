"""The attention probabilities that the model's own forward pass leaves in its workspace."""

from collections.abc import Sequence
from dataclasses import dataclass

from distgpt.engine.engines import Engine, empty_batch
from distgpt.model.activations import Capacity, query_block_size, workspace_size
from distgpt.model.gpt import Model, forward
from distgpt.model.kv_cache import KVCache
from distgpt.model.matrix import row
from distgpt.model.multi_head import block_probabilities, head_of, saved_probabilities
from distgpt.options import Option
from distgpt.system.machine import require_memory

BYTES_PER_PROBABILITY = 32  # as a Python float in a list
VISIBLE = {" ": "·", "\n": "↵", "\t": "→", "<BOS>": "^"}

Map = list[list[float]]  # [query][key]


@dataclass(frozen=True)
class Attention:
    tokens: list[str]
    attention: list[list[Map]]  # [layer][head][query][key], of the layers and heads below
    layers: list[int]
    heads: list[int]

    @property
    def labels(self) -> list[str]:
        """Each token's text, in characters that can be seen."""
        return [VISIBLE.get(token) or "".join(map(_visible, token)) for token in self.tokens]


def _visible(character: str) -> str:
    return VISIBLE.get(character, character if character.isprintable() else "\ufffd")


def chosen(name: str, number: int | None, count: int) -> list[int]:
    """The layer or the head that was asked for, or else all `count` of them."""
    return list(range(count)) if number is None else [Option(int, "", high=count - 1).accept(name, number)]


def attention_maps(
    engine: Engine, model: Model, tokens: list[int], layers: Sequence[int] = (), heads: Sequence[int] = ()
) -> list[list[Map]]:
    """By default, of every layer and head."""
    shape, count = model.shape, len(tokens)
    layers, heads = layers or range(shape.layers), heads or range(shape.heads)
    capacity = Capacity(count, keeps_blocks=True, keeps_probabilities=True)
    results = BYTES_PER_PROBABILITY * len(layers) * len(heads) * count * count
    require_memory(4 * workspace_size(shape, capacity) + results, "Use a shorter --prompt.")
    work, batch = engine.workspaces(shape, capacity)(count), empty_batch(count)
    for position, token in enumerate(tokens):
        batch.tokens[position], batch.positions[position] = token, position
    engine[forward](model, batch._replace(rows=count), work, KVCache(work.probabilities, 0))

    def read(layer: int, number: int) -> Map:
        head = head_of(work.blocks[layer].qkv, shape.heads, number)
        saved = saved_probabilities(work, shape, layer, number, 0)
        blocks = (
            block_probabilities(saved, head, first, True)
            for first in range(0, count, query_block_size(count))
        )
        return [
            [*row(block, i), *[0.0] * (count - block.cols)] for block in blocks for i in range(block.rows)
        ]

    return [[read(layer, number) for number in heads] for layer in layers]
