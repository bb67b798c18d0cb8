"""Writing tokens: draw one from the logits, append it, and run the model again on that token alone."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.assistants import Assistants, assist
from distgpt.engine.engines import Engine, allocate, empty_batch
from distgpt.inference.scoring import scoring_capacity
from distgpt.model.activations import Batch
from distgpt.model.gpt import Model, forward
from distgpt.model.kv_cache import KVCache, kv_cache_size
from distgpt.model.matrix import Floats, Matrix, row, slice_cols
from distgpt.model.parameters import Shape, parameter_count
from distgpt.model.sampling import SamplingRule, sample_tokens

MAX_TOGETHER = 32
MAX_CACHE_FLOATS = 64 << 20
MIN_SHARED_PARAMETERS = 2_000_000  # One core decodes a smaller model as fast as several.


class Start(NamedTuple):
    """What a sequence begins with."""

    tokens: list[int]
    overlap: str = ""  # the end of the prompt that `tokens` leave out, and the next token begins with
    allowed: Sequence[int] = ()  # the tokens that can be next. Empty if all can.


def group_size(shape: Shape) -> int:
    """How many samples are generated as one batch, sharing each pass over the weights."""
    return max(1, min(MAX_TOGETHER, MAX_CACHE_FLOATS // kv_cache_size(shape, 1)))


class Decoder:
    """Each sequence has a window of at most a context of tokens. The first `cached` are in the KV cache."""

    def __init__(
        self, engine: Engine, model: Model, vocabulary: Vocabulary, sequences: int, threads: int = 1
    ) -> None:
        self.engine, self.model, self.vocabulary = engine.caching(), model, vocabulary
        self.capacity = scoring_capacity(model.shape)
        self.workspace_for = engine.workspaces(model.shape, self.capacity._replace(rows=sequences))
        self.batch = empty_batch(self.capacity.rows)
        self.cache = KVCache(allocate(kv_cache_size(model.shape, sequences)), sequences)
        is_large = parameter_count(model.shape) >= MIN_SHARED_PARAMETERS
        self.assistants = Assistants(engine[assist], self.workspace_for(1).linear, (threads - 1) * is_large)
        self.windows: list[list[int]] = [[] for _ in range(sequences)]
        self.cached = [0] * sequences
        self._keys, self._drawn = allocate(sequences, "q"), allocate(sequences, "q")
        # Filling the cache needs no logits, so it runs a model that has them for only one token.
        self._prefiller = model._replace(
            weights=model.weights._replace(head=slice_cols(model.weights.head, 0, 1))
        )
        self._prefill_workspace_for = engine.workspaces(model.shape._replace(vocabulary=1), self.capacity)

    def draw(
        self, starts: Sequence[Start], keys: Sequence[int], rule: SamplingRule, ended: set[int]
    ) -> Iterator[Iterator[tuple[int, int]]]:
        """Step after step, (sequence, token) for each sequence that the caller has not put in `ended`."""
        context, sample = self.model.shape.context, self.engine[sample_tokens]
        for sequence, start in enumerate(starts):
            self.windows[sequence], self.cached[sequence] = start.tokens[-context:], 0
        active: list[int] = []
        for place in count():
            if len(active) != len(starts) - len(ended):
                active = [sequence for sequence in range(len(starts)) if sequence not in ended]
                for i, sequence in enumerate(active):
                    self._keys[i] = keys[sequence]
            if not active:
                return
            logits = self.read(active)
            if place == 0:
                for i, sequence in enumerate(active):
                    _allow_only(row(logits, i), starts[sequence].allowed)
            # <BOS> is never a target, so its logit means nothing.
            sample(self._drawn, logits, self.vocabulary.bos, rule, self._keys, place)
            tokens = self._drawn[: len(active)].tolist()
            for sequence, token in zip(active, tokens, strict=True):
                window = self.windows[sequence]
                window.append(token)
                if len(window) > context:  # Drop the oldest quarter. The rest moves, so it is read again.
                    del window[: max(1, context // 4)]
                    self.cached[sequence] = 0
            yield zip(active, tokens, strict=True)

    def log_probs_after(self, tokens: Sequence[int]) -> list[float]:
        """The log-softmax of the next token's logits. What the last call's tokens share is not read again."""
        window = list(tokens[-self.model.shape.context :])
        self.cached[0] = shared_length([self.windows[0][: self.cached[0]], window[:-1]])
        self.windows[0] = window
        logits = list(row(self.read([0]), 0))
        log_total = log_sum_exp(logits)
        return [logit - log_total for logit in logits]

    def read(self, sequences: list[int]) -> Matrix:
        """The logits that follow these sequences' windows, a row for each."""
        windows, cached = self.windows, self.cached
        if behind := [sequence for sequence in sequences if cached[sequence] < len(windows[sequence]) - 1]:
            self._prefill(behind)
        tokens, positions, owners = self.batch.tokens, self.batch.positions, self.batch.sequences
        for i, sequence in enumerate(sequences):
            tokens[i], positions[i], owners[i] = windows[sequence][-1], cached[sequence], sequence
            cached[sequence] += 1
        work = self.workspace_for(len(sequences))
        if len(sequences) == 1:
            self.assistants.wake()
        self.engine[forward](self.model, self._batch_of(len(sequences)), work, self.cache)
        return work.activations.logits

    def _prefill(self, sequences: list[int]) -> None:
        """Cache all but the last token of each window. Equal windows, as of one prompt, are read once."""
        alike: dict[tuple[int, ...], list[int]] = {}
        for sequence in sequences:
            alike.setdefault(tuple(self.windows[sequence]), []).append(sequence)
        batch, rows = self.batch, 0
        for window, (sequence, *_) in alike.items():
            positions = range(self.cached[sequence], len(window) - 1)
            if rows + len(positions) > self.capacity.rows:
                self._prefill_rows(rows)
                rows = 0
            for position in positions:
                batch.tokens[rows], batch.positions[rows] = window[position], position
                batch.sequences[rows] = sequence
                rows += 1
        self._prefill_rows(rows)
        size, memory = kv_cache_size(self.model.shape, 1), self.cache.memory
        for window, (first, *others) in alike.items():
            for other in others:
                memory[other * size : (other + 1) * size] = memory[first * size : (first + 1) * size]
            for sequence in (first, *others):
                self.cached[sequence] = len(window) - 1

    def _prefill_rows(self, rows: int) -> None:
        self.engine[forward](
            self._prefiller, self._batch_of(rows), self._prefill_workspace_for(rows), self.cache
        )

    def _batch_of(self, rows: int) -> Batch:
        if rows != self.batch.rows:  # The engine is quicker with an argument that it has seen before.
            self.batch = self.batch._replace(rows=rows)
        return self.batch


def shared_length(sequences: Iterable[Sequence[int]]) -> int:
    """How many tokens all of them begin with."""
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False)))


def log_sum_exp(values: Sequence[float]) -> float:
    largest = max(values)
    return largest + math.log(sum(math.exp(value - largest) for value in values))


def _allow_only(logits: Floats, allowed: Sequence[int]) -> None:
    if allowed:
        masked = array("f", [-math.inf]) * len(logits)
        for token in allowed:
            masked[token] = logits[token]
        logits[:] = memoryview(masked)
