"""Samples as text: generated in batches on every core, and handed out in order as they are written."""

import secrets
import threading
from collections.abc import Generator, Iterator
from itertools import batched
from typing import Any

from distgpt.data.normalize import normalize
from distgpt.data.split import LONGEST_SHORT
from distgpt.engine.engines import Engine
from distgpt.inference.decoding import Decoder, Start, group_size, log_sum_exp
from distgpt.inference.healing import possible_starts, weigh_starts
from distgpt.inference.parallel import in_parallel, thread_count
from distgpt.inference.prompts import encode_prompt
from distgpt.inference.sample_text import SampleText
from distgpt.model.gpt import Model
from distgpt.model.rng import FOR_SAMPLES, fold_in, uniform
from distgpt.model.sampling import SamplingRule, sample_token
from distgpt.runs.checkpoint import Description
from distgpt.settings import Sampling

PASSAGE = 500  # characters in a sample, by default
LINES = 20  # samples of a model of lines, by default
START_DRAW = -1  # A sample's tokens take its draws from 0 on.

type Piece = str | None
"""The next characters of a sample, after its prompt. None ends that sample."""


class SampleWriter:
    """Samples are numbered. Each one's random draws follow from the seed and its number alone."""

    def __init__(self, engine: Engine, model: Model, description: Description, sampling: Sampling) -> None:
        self.engine, self.model, self.vocabulary = engine, model, description.vocabulary
        self.count = sampling.count or (LINES if description.settings.lines else 1)
        self.prompt, tokens = encode_prompt(description, sampling.prompt)
        self.starts = possible_starts(description, self.prompt, tokens)
        weighed = weigh_starts(self._decoder(1), self.starts) if len(self.starts) > 1 else []
        self.start_log_probs = [log_sum_exp(list(log_probs.values())) for log_probs in weighed]
        usual_length = LONGEST_SHORT if description.short_documents else PASSAGE
        self.length = usual_length if sampling.length is None else sampling.length
        self.rule = SamplingRule(sampling.temperature, sampling.top_k, sampling.top_p)
        self.key = fold_in(secrets.randbits(32) if sampling.seed is None else sampling.seed, FOR_SAMPLES)
        self.stops = tuple(filter(None, (normalize(s, description.settings.clean) for s in sampling.stop)))

    def texts(self, numbers: range) -> Iterator[str]:
        """Whole samples, each with the prompt."""
        size = min(group_size(self.model.shape), len(numbers))
        groups = batched(numbers, size, strict=False)
        with in_parallel(self.engine, lambda: self._decoder(size), self._whole, groups) as written:
            for texts in written:
                yield from (self.prompt + text for text in texts)

    def pieces(self, numbers: range) -> Generator[Piece]:
        """The first batch comes token by token. Other threads meanwhile write the rest, which come whole."""
        size = min(group_size(self.model.shape), len(numbers))
        groups = batched(numbers, size, strict=False)
        first = next(groups)
        with in_parallel(self.engine, lambda: self._decoder(size), self._whole, groups) as written:
            yield from self._live(self._decoder(size), first)
            for texts in written:
                for text in texts:
                    yield from (text, None)

    def _decoder(self, sequences: int) -> Decoder:
        threads = thread_count(self.engine) if self.count == 1 else 1  # Otherwise each has its own samples.
        return Decoder(self.engine, self.model, self.vocabulary, sequences, threads)

    def _whole(self, decoder: Decoder, numbers: tuple[int, ...], abandoned: threading.Event) -> list[str]:
        written: list[list[str]] = [[] for _ in numbers]
        for sequence, text in self._generate(decoder, numbers, set()):
            if abandoned.is_set():
                break
            written[sequence].append(text)
        return ["".join(parts) for parts in written]

    def _live(self, decoder: Decoder, numbers: tuple[int, ...]) -> Iterator[Piece]:
        """All samples of a batch grow together. Each one's text waits until those before it have ended."""
        waiting: list[list[str]] = [[] for _ in numbers]
        current, ended = 0, set[int]()
        for sequence, text in self._generate(decoder, numbers, ended):
            waiting[sequence].append(text)
            while current < len(numbers):
                if ready := "".join(waiting[current]):
                    yield ready
                waiting[current].clear()
                if current not in ended:
                    break
                yield None
                current += 1

    def _generate(
        self, decoder: Decoder, numbers: tuple[int, ...], ended: set[int]
    ) -> Iterator[tuple[int, str]]:
        """Yields (sequence, text). A sequence joins `ended` just before its last text, which may be empty."""
        if not self.length:
            for sequence in range(len(numbers)):
                ended.add(sequence)
                yield sequence, ""
        keys = [fold_in(self.key, number) for number in numbers]
        starts = [self._start(key) for key in keys]
        texts = [SampleText(self.vocabulary, start.overlap, self.length, self.stops) for start in starts]
        for step in decoder.draw(starts, keys, self.rule, ended):
            for sequence, token in step:
                text = texts[sequence].feed(token)
                if texts[sequence].has_ended:
                    ended.add(sequence)
                yield sequence, text

    def _start(self, key: int) -> Start:
        """Drawn by the same rule as a token."""
        if len(self.starts) == 1:
            return self.starts[0]
        logits: Any = list(self.start_log_probs)  # A copy, as drawing destroys it.
        return self.starts[sample_token(logits, len(logits), self.rule, uniform(fold_in(key, START_DRAW)))]
