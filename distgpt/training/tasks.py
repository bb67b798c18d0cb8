"""What a worker can be asked to do. Each task is a pure function of the shared buffers that it reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distgpt.cluster.place import ALONE, Place
from distgpt.engine.engines import Engine, allocate, empty_batch
from distgpt.inference.scoring import Range, Scorer, open_text, scoring_plan
from distgpt.model.adam import BLOCK, Decision, merge, merge_and_update
from distgpt.model.batch import draw_starts, load_windows, spread_starts
from distgpt.model.gpt import Gradient, Model, backward, score
from distgpt.model.matrix import matrix, row
from distgpt.model.parameters import Shape, parameter_count
from distgpt.model.workspace import Plan, Workspace, aligned_rows, workspace_size
from distgpt.runs.checkpoint import FORMAT
from distgpt.settings import Settings
from distgpt.text.corpus import Corpus
from distgpt.training.machine import require_memory
from distgpt.training.shared import Buffers, SharedBytes
from distgpt.training.windows import EvenWindows

PIECE_ROWS = 512  # A shard goes through the model in pieces, so a large batch costs time, not memory.
MOST_KEPT_MAPS = 32 << 20  # Beyond so many attention probabilities, backward computes them again.
PROCESS_BYTES = 60 << 20

Sampler = Callable[[int, int, int], int]
"""(step, the window's index in its batch, tokens in the training stream) -> where the window starts"""


@dataclass(frozen=True)
class Job:
    """All that a worker needs. cloudpickle carries it, so the sampler may be a lambda or a closure."""

    settings: Settings
    corpus: Corpus
    engine: Engine
    sampler: Sampler | None
    place: Place
    first_format: int = FORMAT  # as in `Description`

    @property
    def shape(self) -> Shape:
        return self.settings.shape(len(self.corpus.vocabulary))


def piece_windows(settings: Settings) -> int:
    """Follows from the settings alone, because it orders a sum."""
    largest_shard = -(-settings.batch // settings.shards)
    pieces = -(-largest_shard // max(1, PIECE_ROWS // settings.context))
    return -(-largest_shard // pieces)


def training_plan(settings: Settings) -> Plan:
    rows = aligned_rows(piece_windows(settings) * settings.context)
    maps = settings.layers * settings.heads * rows * settings.context
    return Plan(rows, keeps_layers=True, keeps_maps=maps <= MOST_KEPT_MAPS)


def memory_needed(settings: Settings, shape: Shape, place: Place = ALONE) -> int:
    """In bytes, for the server and all its workers."""
    busy = min(settings.workers, len(place.part(settings.shards)))
    training = busy * workspace_size(shape, training_plan(settings))
    scoring = settings.workers * workspace_size(shape, scoring_plan(shape))
    shared = Buffers.size(parameter_count(shape), settings.shards, place)
    return shared + 4 * (training + scoring) + (settings.workers + 1) * PROCESS_BYTES


def require_room(settings: Settings, shape: Shape, place: Place) -> None:
    cure = "Lower --width, --layers, --context, --workers or --shards."
    require_memory(memory_needed(settings, shape, place), cure)


class Tasks:
    """`state` is the index of one of the two states in the shared buffers."""

    def __init__(self, job: Job, memory: SharedBytes) -> None:
        self.job, self.settings, self.shape, self.engine = job, job.settings, job.shape, job.engine
        self.buffers = Buffers(memory, parameter_count(self.shape), job.settings.shards, job.place)
        self.shards = job.place.part(job.settings.shards)
        self.train = open_text(job.corpus.train, job.corpus.vocabulary)
        self.validation = open_text(job.corpus.validation, job.corpus.vocabulary)
        self.piece = piece_windows(job.settings)
        self.starts = allocate(self.piece * self.shape.context, "q")
        self.even = EvenWindows(job.settings, self.train.length)
        self.spare = allocate(BLOCK)
        self.batch = empty_batch(self.piece * self.shape.context)

    @cached_property
    def work(self) -> Workspace:
        return self.engine.workspace(self.shape, training_plan(self.settings), self.settings.precision)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.engine, self.shape)

    def gradient(self, state: int, step: int, cuts: int, shard: int) -> tuple[float, int]:
        """Overwrite a slot with the gradient of its shard's summed loss. Returns the loss and tokens.

        While the context grows, `cuts` short windows take the place of each full one.
        """
        engine, settings = self.engine, self.settings
        model = Model(self.shape, self.buffers.states[state].weights, settings.dropout)
        start, stop = (settings.batch * cuts * i // settings.shards for i in (shard, shard + 1))
        slot, loss, tokens = row(self.buffers.slots, shard - self.shards.start), 0.0, 0
        for first in range(start, stop, self.piece * cuts):
            count = min(self.piece * cuts, stop - first)
            self._place_windows(step, cuts, first, count)
            rows = engine[load_windows](
                self.batch,
                self.train,
                self.starts,
                count,
                settings.context // cuts,
                settings.seed,
                step,
                first,
            )
            if not rows:  # Each window was a lone <EOS>, which has nothing to predict.
                continue
            if rows != self.batch.rows:
                self.batch = self.batch._replace(rows=rows)
            loss += engine[score](model, self.batch, self.work)
            engine[backward](Gradient(slot, tokens > 0), model, self.batch, self.work)
            tokens += rows
        if not tokens:
            slot[:] = allocate(len(slot))
        return loss, tokens

    def _place_windows(self, step: int, cuts: int, first: int, count: int) -> None:
        """Overwrite `starts` for `count` of the step's windows, from `first` on."""
        seed, how = self.settings.seed, self.settings.windows
        if self.job.sampler is not None:
            for i in range(count):
                self.starts[i] = self.job.sampler(step, first + i, self.train.length) % self.train.length
        elif how == "even" and self.job.first_format >= 3:
            for i in range(count):
                self.starts[i] = self.even.start(step, cuts, first + i)
        elif how == "even":
            windows = self.settings.batch * cuts
            self.engine[spread_starts](self.starts, count, self.train, seed, step * windows + first)
        else:
            self.engine[draw_starts](self.starts, count, self.train, seed, step, first, how == "prefix")

    def merge_slots(self, start: int, stop: int) -> None:
        """Overwrite a range of the total with this rank's part of the gradient, to be sent out."""
        self.engine[merge](self.buffers.total, self.buffers.norms, self.buffers.slots, start, stop)

    def merge(self, start: int, stop: int) -> None:
        """Overwrite a range of the total with the whole gradient."""
        self.engine[merge](self.buffers.total, self.buffers.norms, self.buffers.terms, start, stop)

    def update(self, state: int, decision: tuple[Any, ...], merged: bool, start: int, stop: int) -> float:
        """Overwrite a range of the other state, from the terms or, if they are `merged`, from their total."""
        buffers = self.buffers
        new, old = buffers.states[1 - state], buffers.states[state]
        terms = matrix(buffers.total, 1, buffers.terms.cols) if merged else buffers.terms
        return self.engine[merge_and_update](
            new, buffers.norms, old, terms, Decision(*decision), self.spare, start, stop
        )

    def score(self, state: int, *ranges: Range) -> tuple[float, int]:
        """The summed loss of some ranges of the held-out text, and how many tokens it is for."""
        weights = self.buffers.states[state].weights
        scores = [self.scorer.score(weights, self.validation, *part) for part in ranges]
        return sum(loss for loss, _ in scores), sum(count for _, count in scores)
