"""A model from a checkpoint, ready to write text and to be scored."""

__lazy_modules__ = ["distgpt.export"]

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from distgpt.data.corpus import Corpus, prepare_for_scoring
from distgpt.data.documents import texts_to_score
from distgpt.data.normalize import normalize
from distgpt.data.options import TextOptions
from distgpt.data.stream import Stream
from distgpt.engine.engines import Engine, load_engine
from distgpt.errors import InputError, Logger
from distgpt.export import export
from distgpt.inference.attention_maps import Attention, attention_maps, chosen
from distgpt.inference.decoding import Decoder, group_size
from distgpt.inference.evaluation import Evaluation, stream_loss
from distgpt.inference.healing import possible_starts
from distgpt.inference.ngram import Ngram
from distgpt.inference.novelty import CopiedPassage, NewLines, copied_passage, lines_in, new_lines
from distgpt.inference.parallel import thread_count
from distgpt.inference.prediction import Prediction, likeliest
from distgpt.inference.prompts import encode_prompt
from distgpt.inference.samples import SampleWriter
from distgpt.inference.scoring import scoring_capacity
from distgpt.inference.text_scores import Score, score_texts
from distgpt.model.activations import workspace_size
from distgpt.model.gpt import Model
from distgpt.model.kv_cache import kv_cache_size
from distgpt.model.parameters import weights_in
from distgpt.options import AnyPath, Option, accepted, as_path, flag, suggestion
from distgpt.runs.checkpoint import Checkpoint, require_same_model
from distgpt.runs.folder import find_checkpoint
from distgpt.runs.text import options_for_other_text, same_corpus, token_cache
from distgpt.settings import READING, TOP, Sampling, Settings
from distgpt.system.machine import require_memory

NEW_TRIES = (2, 10, 50)  # samples drawn by the end of each round, for each new line that is wanted
MIN_STEPS = 100  # A model with fewer is hardly trained, unless its validation loss says otherwise.

type Paths = AnyPath | Sequence[AnyPath]


def _sampling(prompt: str, options: dict[str, Any]) -> Sampling:
    return Sampling(**accepted(Sampling, options | {"prompt": prompt}))


class TrainedModel:
    def __init__(self, run: Path, checkpoint: Checkpoint, engine: Engine, log: Logger) -> None:
        self.run, self.checkpoint, self.engine, self.log = run, checkpoint, engine, log
        self.settings, self.vocabulary = checkpoint.description.settings, checkpoint.description.vocabulary
        shape = checkpoint.description.shape
        self.model = Model(shape, weights_in(checkpoint.state.weights, shape), dropout=0.0)
        self._has_warned = False
        floats = workspace_size(shape, scoring_capacity(shape)) + kv_cache_size(shape, group_size(shape))
        require_memory(4 * floats * thread_count(engine), "Use a larger machine, or fewer of its CPUs.")

    def __repr__(self) -> str:
        return f"TrainedModel({str(self.checkpoint.path)!r})"

    @cached_property
    def corpus(self) -> Corpus:
        """The run's text. Raises InputError if that has moved or changed."""
        return same_corpus(self.checkpoint.description, self.run)

    @cached_property
    def ngram(self) -> Ngram:
        return Ngram(self.corpus.characters.train, self.corpus.characters.vocabulary)

    def opening(self, prompt: str) -> tuple[str, list[int]]:
        return encode_prompt(self.checkpoint.description, prompt)

    def sample(self, prompt: str = "", *, new: bool = False, **options: Any) -> list[str]:
        """Texts that begin with the prompt. `options`: count, length, temperature, top_k, top_p, seed, stop.

        With `new`, only lines that are nowhere in the run's text, each once: fewer, if it writes too few.
        """
        sampling = _sampling(prompt, options)
        if new and not self.settings.lines:
            raise InputError("--new needs a model of --lines. For this one, --novelty says what is copied.")
        writer = self.writer(sampling)
        return self._new_lines(writer) if new else list(writer.texts(range(writer.count)))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The characters that follow the prompt in one sample, each as soon as it is certain."""
        sampling = _sampling(prompt, options)
        if sampling.count not in (None, 1):
            raise InputError("A stream is one sample, so leave count out.")
        return (character for piece in self.writer(sampling).pieces(range(1)) for character in piece or "")

    def writer(self, sampling: Sampling) -> SampleWriter:
        """For samples that are printed as they are written, or are too many to hold in memory."""
        writer = SampleWriter(self.engine, self.model, self.checkpoint.description, sampling)
        self._warn_if_untrained()
        return writer

    def _warn_if_untrained(self) -> None:
        description = self.checkpoint.description
        progress = description.progress
        has_learnt = progress.best_loss is not None and progress.best_loss < 0.75 * description.guessing_loss
        is_early = progress.updates < (
            MIN_STEPS if progress.finished else max(MIN_STEPS, self.settings.warmup)
        )
        if is_early and not (has_learnt or description.parent or self._has_warned):
            self._has_warned = True
            self.log(
                f"This model has been trained for only {progress.step:,} steps ({progress.tokens:,} tokens), "
                "so expect noise."
            )

    def _new_lines(self, writer: SampleWriter) -> list[str]:
        corpus, count, drawn = self.corpus.characters, writer.count, 0
        streams = corpus.train, corpus.validation
        found: dict[str, None] = {}
        for tries in NEW_TRIES if writer.rule.temperature else NEW_TRIES[:1]:
            lines = dict.fromkeys(writer.texts(range(drawn, tries * count)))
            known = set().union(*(lines_in(stream, corpus.vocabulary, lines) for stream in streams))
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
            return new_lines(self.corpus.characters, samples)
        prompt = self.opening(prompt)[0]
        return copied_passage(self.corpus.characters, [sample.removeprefix(prompt) for sample in samples])

    def predict(self, prompt: str = "", top: int = TOP) -> list[Prediction]:
        """The `top` likeliest tokens after the prompt, likeliest first. With 0, all of them."""
        top = Option(int, "").accept("top", top)
        starts = possible_starts(self.checkpoint.description, *self._read_prompt(prompt))
        self._warn_if_untrained()
        return likeliest(Decoder(self.engine, self.model, self.vocabulary, 1), starts, top)

    def attention(self, prompt: str, layer: int | None = None, head: int | None = None) -> Attention:
        """The maps for this prompt's tokens. By default, all."""
        shape, tokens = self.model.shape, self._read_prompt(prompt)[1][-self.model.shape.context :]
        layers, heads = chosen("layer", layer, shape.layers), chosen("head", head, shape.heads)
        maps = attention_maps(self.engine, self.model, tokens, layers, heads)
        return Attention([self.vocabulary.names[token] for token in tokens], maps, layers, heads)

    def _read_prompt(self, prompt: str) -> tuple[str, list[int]]:
        """As `opening`, with a warning if it does not fit the context."""
        (prompt, tokens), context = self.opening(_sampling(prompt, {}).prompt), self.model.shape.context
        if len(tokens) > context:
            seen = self.vocabulary.characters_in(tokens[-context:])
            self.log(f"The model sees only the prompt's last {seen:,} characters.")
        return prompt, tokens

    def export(self, format: str, out: AnyPath) -> list[Path]:
        """Write the model as `hf` or `gguf`. Returns the folder, or the file and its Modelfile."""
        return export(self.checkpoint, format, as_path(out, "out"))

    def score(self, texts: str | Iterable[str] = (), *, data: Paths = (), **reading: Any) -> list[Score]:
        """A score for each of the texts, and then for each line or record of `data`.

        `reading` says how `data` is read: encoding, lines, field, template, separator and raw.
        """
        return list(self.scores(texts, data=data, **reading))

    def scores(
        self, texts: str | Iterable[str] = (), *, data: Paths = (), **reading: Any
    ) -> Generator[Score]:
        """As `score`, for more than should be held in memory."""
        if not isinstance(texts, Iterable):
            raise InputError(f"score needs a text or a list of texts, not {texts!r:.60}. Give files as data.")
        paths, options = self._reading(data, reading)
        every: Iterable[str] = map(self._normalized, [texts] if isinstance(texts, str) else texts)
        if paths:
            every = chain(every, texts_to_score(paths, options, self.log))
        self._warn_if_untrained()
        return score_texts(self.engine, self.model, self.checkpoint.description, every, options.lines)

    def _normalized(self, text: str) -> str:
        if not isinstance(text, str):
            raise InputError(f"score needs texts, not {text!r:.60}. Give files as data.")
        return normalize(text, self.settings.clean)

    def evaluate(
        self, data: Paths = (), encoding: str | None = None, lines: bool | None = None, **reading: Any
    ) -> Evaluation:
        """The loss on whole files or, without any, on the run's own held-out text. `reading`: see `score`."""
        reading |= {"encoding": encoding, "lines": lines}
        paths, options = self._reading(data, reading)
        if paths:
            stream, unknown = prepare_for_scoring(paths, options, token_cache(), self.vocabulary, self.log)
        else:
            for name, value in reading.items():
                if name != "encoding" and value not in (None, getattr(self.settings, name)):
                    raise InputError(
                        f"The run's held-out text is read as it was trained. {flag(name)} needs --data."
                    )
            stream, unknown = self.corpus.validation, 0
        loss, chars = self._score(stream)
        subwords = self.vocabulary if self.vocabulary.is_subword else None
        try:
            baseline: tuple[float | None, float | None] = self.ngram.loss(stream, subwords), self.ngram.share
        except InputError as error:
            self.log(f"There is no n-gram to compare with. {error}")
            baseline = None, None
        return Evaluation(loss, loss / math.log(2), math.exp(min(loss, 700)), chars, unknown, *baseline)

    def _score(self, stream: Stream) -> tuple[float, int]:
        return stream_loss(self.engine, self.model, self.vocabulary, stream)

    def _reading(self, data: Paths, reading: dict[str, Any]) -> tuple[list[Path], TextOptions]:
        if unknown := sorted(reading.keys() - set(READING)):
            raise InputError(f"There is no option {unknown[0]!r:.60}.{suggestion(unknown[0], READING)}")
        paths = [Path(path) for path in accepted(Settings, {"data": data})["data"]]
        return paths, options_for_other_text(self.checkpoint.description, paths, **reading)


def load_model(run: Path, which: str, engine: str, log: Logger) -> TrainedModel:
    Option(str, "", choices=("best", "last")).accept("checkpoint", which)
    accepted(Settings, {"engine": engine})
    checkpoint = find_checkpoint(run, which, log, keep=("weights",))
    loaded = load_engine(engine, log)
    require_same_model(checkpoint, loaded)
    return TrainedModel(run, checkpoint, loaded, log)
