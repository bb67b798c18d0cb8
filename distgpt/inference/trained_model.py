"""A model from a checkpoint, ready to write text and to be scored."""

__lazy_modules__ = ["distgpt.export"]

import math
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from distgpt.data.corpus import Corpus, prepare_for_scoring
from distgpt.data.normalize import normalize
from distgpt.data.split import LONGEST_SHORT
from distgpt.data.stream import Stream
from distgpt.engine.engines import Engine, load_engine
from distgpt.errors import InputError, Logger
from distgpt.export import export
from distgpt.inference.attention_maps import Attention, attention_maps
from distgpt.inference.decoding import Decoder, group_size
from distgpt.inference.ngram import Ngram
from distgpt.inference.novelty import CopiedPassage, NewLines, copied_passage, lines_in, new_lines
from distgpt.inference.scoring import Scorer, open_text, scoring_capacity, scoring_tasks
from distgpt.model.activations import workspace_size
from distgpt.model.gpt import Model
from distgpt.model.kv_cache import kv_cache_size
from distgpt.model.parameters import weights_in
from distgpt.model.rng import FOR_SAMPLES, fold_in
from distgpt.model.sampling import SamplingRule
from distgpt.options import AnyPath, Option, accepted, as_path
from distgpt.runs.checkpoint import Checkpoint, Description, require_same_model
from distgpt.runs.folder import find_checkpoint
from distgpt.runs.text import same_corpus, text_options, token_cache
from distgpt.settings import Sampling, Settings
from distgpt.system.machine import require_memory, usable_cores

NEW_TRIES = (2, 10, 50)  # samples drawn by the end of each round, for each new line that is wanted
PASSAGE = 500  # characters in a sample, by default
MIN_STEPS = 100  # A model with fewer is hardly trained, unless its validation loss says otherwise.


@dataclass(frozen=True)
class Evaluation:
    loss: float  # in nats a character
    bits_per_char: float
    perplexity: float
    chars: int  # that were scored, each document's <EOS> among them
    unknown_chars: int  # that were left out, as the vocabulary lacks them
    ngram_loss: float | None  # of a 5-gram model on the same text; None if the training text is gone
    ngram_share: float | None  # of the training text that it was fitted on: below 1 for large texts


def encode_prompt(description: Description, prompt: str) -> tuple[str, list[int]]:
    """The prompt as the training text would spell it, and the tokens that the model reads for it."""
    vocabulary, prompt = description.vocabulary, normalize(prompt, description.settings.clean)
    if description.starts_at_bos:
        return prompt, [vocabulary.bos, *vocabulary.encode(prompt)]
    return prompt, vocabulary.encode(prompt or "\n")


def _sampling(prompt: str, options: dict[str, Any]) -> Sampling:
    return Sampling(**accepted(Sampling, options | {"prompt": prompt}))


def _key(sampling: Sampling) -> int:
    return fold_in(secrets.randbits(32) if sampling.seed is None else sampling.seed, FOR_SAMPLES)


def _rule(sampling: Sampling) -> SamplingRule:
    return SamplingRule(sampling.temperature, sampling.top_k, sampling.top_p)


class TrainedModel:
    def __init__(self, run: Path, checkpoint: Checkpoint, engine: Engine, log: Logger) -> None:
        self.run, self.checkpoint, self.engine, self.log = run, checkpoint, engine, log
        self.settings, self.vocabulary = checkpoint.description.settings, checkpoint.description.vocabulary
        shape = checkpoint.description.shape
        self.model = Model(shape, weights_in(checkpoint.state.weights, shape), dropout=0.0)
        self._has_warned = False
        self._threads = usable_cores() if engine.name == "compiled" else 1  # Compiled code frees the GIL.
        floats = workspace_size(shape, scoring_capacity(shape)) + kv_cache_size(shape, group_size(shape))
        require_memory(4 * floats * self._threads, "Use a larger machine, or fewer of its CPUs.")

    def __repr__(self) -> str:
        return f"TrainedModel({str(self.checkpoint.path)!r})"

    @cached_property
    def corpus(self) -> Corpus:
        """The run's text. Raises InputError if that has moved or changed."""
        return same_corpus(self.checkpoint.description, self.run)

    @cached_property
    def ngram(self) -> Ngram:
        return Ngram(self.corpus.train, self.vocabulary)

    def opening(self, prompt: str) -> tuple[str, list[int]]:
        return encode_prompt(self.checkpoint.description, prompt)

    def sample(self, prompt: str = "", *, new: bool = False, **options: Any) -> list[str]:
        """Texts that begin with the prompt. `options`: count, length, temperature, top_k, top_p and seed.

        With `new`, only lines that are nowhere in the run's text, each once: fewer, if it writes too few.
        """
        sampling = _sampling(prompt, options)
        return self._new_lines(sampling) if new else list(self.samples(sampling))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The characters that follow the prompt in one sample, each as soon as it is drawn."""
        sampling = _sampling(prompt, options)
        if sampling.count not in (None, 1):
            raise InputError("A stream is one sample, so leave count out.")
        self._warn_if_untrained()
        decoder, keys = Decoder(self.engine, self.model, self.vocabulary, 1), [fold_in(_key(sampling), 0)]
        drawn = decoder.generate(self.opening(prompt)[1], keys, self._length(sampling), _rule(sampling))
        return (self.vocabulary.tokens[token] for _, token in drawn)

    def samples(self, sampling: Sampling) -> Iterator[str]:
        """As `sample`, for more than should be held in memory."""
        return self._samples(sampling, _key(sampling), range(self._count(sampling)))

    def _length(self, sampling: Sampling) -> int:
        usual = LONGEST_SHORT if self.checkpoint.description.short_documents else PASSAGE
        return usual if sampling.length is None else sampling.length

    def _warn_if_untrained(self) -> None:
        description = self.checkpoint.description
        progress, guessing = description.progress, math.log(len(self.vocabulary))
        has_learnt = progress.best_loss is not None and progress.best_loss < 0.75 * guessing
        is_early = progress.updates < (
            MIN_STEPS if progress.finished else max(MIN_STEPS, self.settings.warmup)
        )
        if is_early and not (has_learnt or description.parent or self._has_warned):
            self._has_warned = True
            self.log(
                f"This model has been trained for only {progress.step:,} steps ({progress.tokens:,} tokens), "
                "so expect noise."
            )

    def _count(self, sampling: Sampling) -> int:
        return sampling.count or (20 if self.settings.lines else 1)

    def _samples(self, sampling: Sampling, key: int, numbers: range) -> Iterator[str]:
        prompt, start = self.opening(sampling.prompt)
        self._warn_if_untrained()
        size, rule = min(group_size(self.model.shape), len(numbers)), _rule(sampling)
        local, abandoned = threading.local(), threading.Event()

        def write(first: int) -> list[str]:
            if not hasattr(local, "decoder"):
                local.decoder = Decoder(self.engine, self.model, self.vocabulary, size)
            keys = [fold_in(key, number) for number in numbers[first : first + size]]
            written: list[list[int]] = [[] for _ in keys]
            for sequence, token in local.decoder.generate(start, keys, self._length(sampling), rule):
                if abandoned.is_set():
                    break
                written[sequence].append(token)
            return [prompt + self.vocabulary.decode(tokens) for tokens in written]

        for group in self._in_parallel(write, range(0, len(numbers), size), abandoned):
            yield from group

    def _new_lines(self, sampling: Sampling) -> list[str]:
        if not self.settings.lines:
            raise InputError("--new needs a model of --lines. For this one, --novelty says what is copied.")
        streams = self.corpus.train, self.corpus.validation
        count, key, drawn = self._count(sampling), _key(sampling), 0
        found: dict[str, None] = {}
        for tries in NEW_TRIES if sampling.temperature else NEW_TRIES[:1]:
            lines = dict.fromkeys(self._samples(sampling, key, range(drawn, tries * count)))
            known = set().union(*(lines_in(stream, self.vocabulary, lines) for stream in streams))
            found |= {line: None for line in lines if line.strip() and line not in known}
            drawn = tries * count
            if len(found) >= count:
                return list(found)[:count]
        self.log(f"Only {len(found):,} of {drawn:,} samples were new. Try a higher --temperature.")
        return list(found)

    def novelty(self, samples: Sequence[str], prompt: str = "") -> NewLines | CopiedPassage:
        """How much of these samples is not in the training text. A passage's `prompt` is left out."""
        if isinstance(samples, str) or not samples:
            raise InputError("novelty needs a list of samples.")
        if self.settings.lines:
            return new_lines(self.corpus, samples)
        prompt = self.opening(prompt)[0]
        return copied_passage(self.corpus, [sample.removeprefix(prompt) for sample in samples])

    def attention(self, prompt: str) -> Attention:
        """Each head's map, for the tokens that the model reads before it continues this prompt."""
        tokens, context = self.opening(_sampling(prompt, {}).prompt)[1], self.model.shape.context
        if len(tokens) > context:
            self.log(f"The model sees only the prompt's last {context:,} characters.")
        tokens = tokens[-context:]
        names = [self.vocabulary.tokens[token] for token in tokens]
        return Attention(names, attention_maps(self.engine, self.model, tokens))

    def export(self, format: str, out: AnyPath) -> list[Path]:
        """Write the model as `hf` or `gguf`. Returns the folder, or the file and its Modelfile."""
        return export(self.checkpoint, format, as_path(out, "out"))

    def evaluate(
        self, data: AnyPath | Sequence[AnyPath] = (), encoding: str | None = None, lines: bool | None = None
    ) -> Evaluation:
        """The loss on whole files or, without any, on the run's own held-out text."""
        paths = [Path(path) for path in accepted(Settings, {"data": data})["data"]]
        if not paths and lines not in (None, self.settings.lines):
            raise InputError(
                "The run's held-out text is read as it was trained. To read one otherwise, give --data."
            )
        stream, unknown = self._stream_of(paths, encoding, lines) if paths else (self.corpus.validation, 0)
        loss, chars = self._score(stream)
        try:
            baseline: tuple[float | None, float | None] = self.ngram.loss(stream), self.ngram.share
        except InputError as error:
            self.log(f"There is no n-gram to compare with. {error}")
            baseline = None, None
        return Evaluation(loss, loss / math.log(2), math.exp(min(loss, 700)), chars, unknown, *baseline)

    def _score(self, stream: Stream) -> tuple[float, int]:
        text, local = open_text(stream, self.vocabulary), threading.local()

        def score(part: tuple[int, int]) -> tuple[float, int]:
            if not hasattr(local, "scorer"):
                local.scorer = Scorer(self.engine, self.model.shape)
            scorer: Scorer = local.scorer
            return scorer.score(self.model, text, *part)

        ranges = scoring_tasks(self.engine, text, self.model.shape)
        scores = list(self._in_parallel(score, ranges, threading.Event()))
        chars = sum(count for _, count in scores)
        return sum(loss for loss, _ in scores) / chars, chars

    def _stream_of(self, paths: list[Path], encoding: str | None, lines: bool | None) -> tuple[Stream, int]:
        own = [Path(path) for path in self.settings.data + self.settings.val_data]
        is_own = all(any(map(path.is_relative_to, own)) for path in paths)  # Others may be saved otherwise.
        options = text_options(
            vars(self.settings) | ({} if lines is None else accepted(Settings, {"lines": lines}))
        )
        options = replace(options, encoding=encoding or (options.encoding if is_own else "utf-8"))
        return prepare_for_scoring(paths, options, token_cache(), self.vocabulary)

    def _in_parallel[Result](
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


def load_model(run: Path, which: str, engine: str, log: Logger) -> TrainedModel:
    Option(str, "", choices=("best", "last")).accept("checkpoint", which)
    accepted(Settings, {"engine": engine})
    checkpoint = find_checkpoint(run, which, log, keep=("weights",))
    loaded = load_engine(engine, log)
    require_same_model(checkpoint, loaded)
    return TrainedModel(run, checkpoint, loaded, log)
