"""Writing text: draw a token from the logits, append it, and run the model again on that token alone."""

import math
from collections.abc import Iterator

from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import Engine, allocate, empty_batch
from distgpt.inference.scoring import scoring_capacity
from distgpt.model.gpt import Model, forward
from distgpt.model.kv_cache import KVCache, kv_cache_size
from distgpt.model.matrix import row
from distgpt.model.parameters import Shape
from distgpt.model.rng import fold_in, uniform
from distgpt.model.sampling import SamplingRule, sample_token

MAX_TOGETHER = 32
MAX_CACHE_FLOATS = 64 << 20


def group_size(shape: Shape) -> int:
    """How many samples are generated as one batch, sharing each pass over the weights."""
    return max(1, min(MAX_TOGETHER, MAX_CACHE_FLOATS // kv_cache_size(shape, 1)))


class Decoder:
    def __init__(self, engine: Engine, model: Model, vocabulary: Vocabulary, sequences: int) -> None:
        self.engine, self.model, self.vocabulary = engine.caching(), model, vocabulary
        self.capacity = scoring_capacity(model.shape)
        self.workspace_for = engine.workspaces(model.shape, self.capacity)
        self.batch = empty_batch(self.capacity.rows)
        self.cache = KVCache(allocate(kv_cache_size(model.shape, sequences)), sequences)
        self.logits = self.workspace_for(self.capacity.rows).activations.logits

    def generate(
        self, start: list[int], keys: list[int], length: int, rule: SamplingRule
    ) -> Iterator[tuple[int, int]]:
        """Continue `start` once for each random key. Yields (sequence, token) until <EOS> or `length`."""
        drawn = self.draw(start, keys, length, rule, set())
        return ((sequence, token) for sequence, token in drawn if token != self.vocabulary.eos)

    def draw(
        self, start: list[int], keys: list[int], length: int, rule: SamplingRule, ended: set[int]
    ) -> Iterator[tuple[int, int]]:
        """As `generate`, with each <EOS>. That adds its sequence to `ended`, as the caller may too."""
        context, sample = self.model.shape.context, self.engine[sample_token]
        bos, eos = self.vocabulary.bos, self.vocabulary.eos
        windows = {sequence: list(start[-context:]) for sequence in range(len(keys))}
        cached, fresh = 0, len(windows[0])
        for place in range(length):
            for sequence, last_row in self.read(windows, cached, fresh):
                logits = row(self.logits, last_row)
                logits[bos] = -math.inf  # It is never a target, so its logit means nothing.
                token = sample(logits, self.logits.cols, rule, uniform(fold_in(keys[sequence], place)))
                windows[sequence].append(token)
                if token == eos:
                    ended.add(sequence)
                yield sequence, token
            windows = {sequence: window for sequence, window in windows.items() if sequence not in ended}
            if not windows:
                return
            cached, fresh = cached + fresh, 1
            if cached == context:  # Full. Drop the oldest quarter, and compute the rest at its new positions.
                dropped = max(1, context // 4)
                windows = {sequence: window[dropped:] for sequence, window in windows.items()}
                cached, fresh = 0, context - dropped + 1

    def read(self, windows: dict[int, list[int]], cached: int, fresh: int) -> Iterator[tuple[int, int]]:
        """Run the model on each window's `fresh` tokens. Yields each sequence with its last row."""
        batch, sequences, together = self.batch, list(windows), self.capacity.rows // fresh
        for first in range(0, len(sequences), together):
            some, rows = sequences[first : first + together], 0
            for sequence in some:
                for position in range(cached, cached + fresh):
                    batch.tokens[rows] = windows[sequence][position]
                    batch.positions[rows], batch.sequences[rows] = position, sequence
                    rows += 1
            if rows != batch.rows:  # The engine is quicker with an argument that it has seen before.
                batch = self.batch = batch._replace(rows=rows)
            self.engine[forward](self.model, batch, self.workspace_for(rows), self.cache)
            yield from zip(some, range(fresh - 1, rows, fresh), strict=True)
