"""A model from a checkpoint, ready to write text and to be scored."""

import math
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from distgpt.engine.engines import Engine, load_engine
from distgpt.inference.decoding import Decoder, group_size
from distgpt.inference.scoring import Scorer, open_text, scoring_plan, scoring_tasks
from distgpt.model.cache import cache_size
from distgpt.model.choice import Choice
from distgpt.model.gpt import Model
from distgpt.model.noise import FOR_SAMPLES, mix
from distgpt.model.workspace import workspace_size
from distgpt.runs.checkpoint import Checkpoint
from distgpt.runs.folder import Tell, find_checkpoint
from distgpt.settings import Sampling
from distgpt.text.corpus import Stream, prepare_for_scoring
from distgpt.text.normalize import normalize
from distgpt.training.machine import require_memory, usable_cores
from distgpt.training.start import same_corpus
from distgpt.training.texts import text_options, token_cache

Result = TypeVar("Result")


@dataclass(frozen=True)
class Evaluation:
    loss: float  # in nats a character
    bits_per_char: float
    perplexity: float
    chars: int  # that were scored, each document's <EOS> among them
    unknown_chars: int  # that were left out, as the vocabulary lacks them


class TrainedModel:
    def __init__(self, run: Path, checkpoint: Checkpoint, engine: Engine) -> None:
        self.run, self.checkpoint, self.engine = run, checkpoint, engine
        self.settings, self.vocabulary = checkpoint.description.settings, checkpoint.description.vocabulary
        self.model = Model(checkpoint.description.shape, checkpoint.state.weights, dropout=0.0)
        shape = self.model.shape
        self._threads = usable_cores() if engine.name == "compiled" else 1  # Compiled code frees the GIL.
        floats = workspace_size(shape, scoring_plan(shape)) + cache_size(shape, group_size(shape))
        require_memory(4 * floats * self._threads, "Use a larger machine, or fewer of its CPUs.")

    def opening(self, prompt: str) -> tuple[str, list[int]]:
        """The prompt as the training text would spell it, and the tokens that the model reads for it."""
        prompt = normalize(prompt, self.settings.clean)
        if self.settings.lines:
            return prompt, [self.vocabulary.bos, *self.vocabulary.encode(prompt)]
        return prompt, self.vocabulary.encode(prompt or "\n")  # A model of files has hardly seen <BOS>.

    def samples(self, sampling: Sampling) -> Iterator[str]:
        """Each begins with the prompt."""
        prompt, start = self.opening(sampling.prompt)
        count, size = sampling.count or (20 if self.settings.lines else 1), group_size(self.model.shape)
        key = mix(secrets.randbits(32) if sampling.seed is None else sampling.seed, FOR_SAMPLES)
        choice = Choice(sampling.temperature, sampling.top_k, sampling.top_p)
        local, abandoned = threading.local(), threading.Event()

        def write(first: int) -> list[str]:
            if not hasattr(local, "decoder"):
                local.decoder = Decoder(self.engine, self.model, self.vocabulary, min(size, count))
            keys = [mix(key, index) for index in range(first, min(first + size, count))]
            written: list[list[int]] = [[] for _ in keys]
            for sequence, token in local.decoder.generate(start, keys, sampling.length, choice):
                if abandoned.is_set():
                    break
                written[sequence].append(token)
            return [prompt + self.vocabulary.decode(tokens) for tokens in written]

        for group in self._in_parallel(write, range(0, count, size), abandoned):
            yield from group

    def evaluate(self, data: Sequence[str] = (), encoding: str | None = None) -> Evaluation:
        """The loss on whole files or, without any, on the run's own held-out text."""
        stream, unknown = self._stream_of(data, encoding)
        text, local = open_text(stream, self.vocabulary), threading.local()

        def score(piece: tuple[int, int]) -> tuple[float, int]:
            if not hasattr(local, "scorer"):
                local.scorer = Scorer(self.engine, self.model.shape)
            scorer: Scorer = local.scorer
            return scorer.score(self.model.weights, text, *piece)

        scores = list(
            self._in_parallel(score, scoring_tasks(self.engine, text, self.model.shape), threading.Event())
        )
        chars = sum(count for _, count in scores)
        loss = sum(loss for loss, _ in scores) / chars
        return Evaluation(loss, loss / math.log(2), math.exp(min(loss, 700)), chars, unknown)

    def _stream_of(self, data: Sequence[str], encoding: str | None) -> tuple[Stream, int]:
        if not data:
            return same_corpus(self.checkpoint.description, self.run).validation, 0
        own = [Path(path) for path in self.settings.data + self.settings.val_data]
        paths = [Path(os.path.abspath(path)) for path in data]
        is_own = all(
            any(map(path.is_relative_to, own)) for path in paths
        )  # Other files may be saved otherwise.
        options = text_options(vars(self.settings))
        options = replace(options, encoding=encoding or (options.encoding if is_own else "utf-8"))
        return prepare_for_scoring(paths, options, token_cache(), self.vocabulary)

    def _in_parallel(
        self, function: Callable[[Any], Result], items: Sequence[Any], abandoned: threading.Event
    ) -> Iterator[Result]:
        """The results in order. Sets `abandoned` if the caller leaves early, as on Ctrl-C."""
        with self.engine.one_thread(), ThreadPoolExecutor(self._threads) as pool:
            try:
                for first in range(0, len(items), 64 * self._threads):
                    yield from pool.map(function, items[first : first + 64 * self._threads])
            finally:
                abandoned.set()
                pool.shutdown(cancel_futures=True)


def load_model(run: Path, which: str, engine: str, tell: Tell) -> TrainedModel:
    checkpoint = find_checkpoint(run, which, tell, keep=("weights",))
    return TrainedModel(run, checkpoint, load_engine(engine, tell))
