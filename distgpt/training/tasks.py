"""What workers can be asked to do. A task has numbered parts, which any worker may take.

No part writes a buffer that it reads, except one that it has first overwritten, so any can be run again.
`state` is the index of one of the two optimizer states in the shared buffers.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

from distgpt.cluster.ranks import Place
from distgpt.data.batches import golden_ratio_starts, load_windows, random_starts
from distgpt.data.windows import EvenWindows
from distgpt.engine.engines import allocate, empty_batch
from distgpt.engine.negatives import allocate_negatives, sampled_loss_and_backward, token_counts
from distgpt.engine.packed_weights import PackedWeights
from distgpt.inference.scoring import Range, Scorer, open_text, scoring_tasks, subset_tasks
from distgpt.model import gpt
from distgpt.model.activations import Batch, Workspace
from distgpt.model.matrix import matrix, row
from distgpt.model.parameters import Weights, parameter_count, weights_in
from distgpt.model.sampled_softmax import ROWS_PER_DRAW, Negatives, negative_chances
from distgpt.optim.adam import CHUNK, Hyperparameters, sum_and_update, sum_gradients
from distgpt.training.board import STAGES, WINDOWS, Report
from distgpt.training.job import Job, microbatch_windows, training_capacity
from distgpt.training.shared import Buffers, SharedBytes


class TaskContext:
    """One process's views of the shared buffers, and its private memory."""

    def __init__(self, job: Job, memory: SharedBytes) -> None:
        self.job, self.settings, self.shape, self.engine = job, job.settings, job.shape, job.engine.caching()
        self.parameters = parameter_count(self.shape)
        self.buffers = Buffers(memory, self.parameters, job.settings.shards, job.place)
        self.shards = range(self.buffers.slots.rows)  # of this rank
        self.weights = [weights_in(state.weights, self.shape) for state in self.buffers.states]
        self.models = [gpt.Model(self.shape, weights, job.settings.dropout) for weights in self.weights]
        self.gradients: dict[int, Weights] = {}  # for each shard that this process has computed
        self.train = open_text(job.corpus.train, job.corpus.vocabulary)
        self.validation = open_text(job.corpus.validation, job.corpus.vocabulary)
        self.even_windows = EvenWindows(job.settings, self.train.length)
        self.microbatch = microbatch_windows(job.settings)
        self.starts = allocate(self.microbatch * self.shape.context, "q")
        self.batch = empty_batch(self.microbatch * self.shape.context)
        self.chunk_sum = allocate(CHUNK)
        self.announcing = lru_cache(maxsize=16)(self._announcing)

    @cached_property
    def workspace_for(self) -> Callable[[int], Workspace]:
        capacity = training_capacity(self.settings)
        copies = [copy for packed in self.packed_weights for copy in packed.copies]
        return self.engine.workspaces(self.shape, capacity, self.settings.precision, prepacked=copies)

    @cached_property
    def packed_weights(self) -> list[PackedWeights]:
        """For each state. They borrow the other state's memory, which is free until the step's update."""
        unused = ["head"] if self.settings.negatives else []
        return [
            PackedWeights(self.engine, state.weights, self.shape, self.settings.precision, spare, unused)
            for state, spare in zip(self.buffers.states, reversed(self.buffers.state_memory), strict=True)
        ]

    @cached_property
    def negatives(self) -> Negatives:
        chances = negative_chances(token_counts(self.train, self.shape.vocabulary), self.settings.negatives)
        return allocate_negatives(chances, self.shape.width, self.settings.seed)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.engine, self.shape, self.job.corpus.vocabulary)

    @cached_property
    def validation_parts(self) -> list[tuple[Range, ...]]:
        engine, text, tokens = self.engine, self.validation, self.settings.val_tokens
        if 0 < tokens < text.length:
            return subset_tasks(engine, text, self.shape, tokens)
        return [(part,) for part in scoring_tasks(engine, text, self.shape)]

    def _announcing(self, rows: int, report: Report) -> Workspace:
        """A workspace in which the backward pass tells the server how far it has come."""
        return self.workspace_for(rows)._replace(stages_done=report.integers[STAGES:])

    def chunks(self, part: int, parts: int) -> tuple[int, int]:
        """Where one of so many parts of the parameters starts and stops. Each has whole chunks."""
        chunks = Place(part, parts).part(-(-self.parameters // CHUNK))
        return chunks.start * CHUNK, min(self.parameters, chunks.stop * CHUNK)

    def gradient_of(self, shard: int) -> Weights:
        if shard not in self.gradients:
            self.gradients[shard] = weights_in(row(self.buffers.slots, shard), self.shape)
        return self.gradients[shard]

    def load_batch(self, step: int, context_divisor: int, first: int, count: int) -> Batch:
        """`count` of the step's windows, from `first` on."""
        engine, settings, text, starts = self.engine, self.settings, self.train, self.starts
        if sampler := self.job.sampler:
            for i in range(count):
                starts[i] = sampler(step, first + i, text.length) % text.length
        elif settings.windows != "even":
            engine[random_starts](
                starts, count, text, settings.seed, step, first, settings.windows == "prefix"
            )
        elif self.job.first_format >= 3:
            for i in range(count):
                starts[i] = self.even_windows.start(step, context_divisor, first + i)
        else:
            earlier = step * settings.batch * context_divisor + first
            engine[golden_ratio_starts](starts, count, text, settings.seed, earlier)
        length = settings.context // context_divisor
        rows = engine[load_windows](self.batch, text, starts, count, length, settings.seed, step, first)
        if rows != self.batch.rows:
            self.batch = self.batch._replace(rows=rows)
        return self.batch


class Task(Protocol):
    def run(self, here: TaskContext, part: int, report: Report, /) -> bool:
        """One turn at a part. Returns whether that is complete. If not, any worker may have the next turn."""


def run_here(task: Task, here: TaskContext, part: int = 0) -> list[float]:
    """A whole part, in this process. Returns its totals."""
    report = Report()
    while not task.run(here, part, report):
        pass
    return list(report.totals)


class PackWeights(NamedTuple):
    """Overwrite the packed weights, which every shard's gradient then reads."""

    state: int
    parts: int

    def run(self, here: TaskContext, part: int, _: Report) -> bool:
        here.packed_weights[self.state].pack(part, self.parts)
        return True


class ComputeGradient(NamedTuple):
    """Overwrite each shard's slot with the gradient of its summed loss. A turn is one microbatch.

    The totals are that loss, its tokens, and the characters that they stand for.
    """

    state: int
    step: int
    context_divisor: int  # While the context grows, so many short windows take the place of each full one.
    windows: range  # of the batch, that this rank has

    def run(self, here: TaskContext, shard: int, report: Report) -> bool:
        model, gradient, totals = here.models[self.state], here.gradient_of(shard), report.totals
        own = Place(shard, len(here.shards)).part(len(self.windows))
        left = self.windows[own.start + report.integers[WINDOWS] : own.stop]
        count, is_last = min(len(left), here.microbatch), len(left) <= here.microbatch
        divisor = self.context_divisor
        batch = here.load_batch(self.step, divisor, left.start * divisor, count * divisor)

        if batch.rows:  # Otherwise each window was a lone <EOS>, which has nothing to predict.
            is_awaited = is_last and here.job.place.ranks > 1
            work = here.announcing(batch.rows, report) if is_awaited else here.workspace_for(batch.rows)
            engine, settings, add = here.engine, here.settings, totals[1] > 0
            if settings.negatives:
                draw = (self.step * settings.batch + left.start) * settings.context // ROWS_PER_DRAW
                totals[0] += sampled_loss_and_backward(
                    engine, gradient, add, model, batch, work, here.negatives, draw
                )
            else:
                totals[0] += engine[gpt.loss](model, batch, work)
                engine[gpt.backward](gradient, add, model, batch, work)
            totals[1] += batch.rows
            totals[2] += here.job.corpus.vocabulary.characters_in(batch.targets[: batch.rows])
        if is_last and not totals[1]:
            gradient.flat[:] = allocate(len(gradient.flat))
        report.integers[WINDOWS] += count
        return is_last


class SumGradients(NamedTuple):
    """Overwrite the total with the whole gradient, and the norms with its chunks' squared norms."""

    parts: int

    def run(self, here: TaskContext, part: int, _: Report) -> bool:
        buffers = here.buffers
        here.engine[sum_gradients](
            buffers.total, buffers.norms, buffers.terms, *here.chunks(part, self.parts)
        )
        return True


class Update(NamedTuple):
    """Overwrite the other state with Adam's step. The first total is the new weights' sum of squares."""

    state: int
    hyperparameters: Hyperparameters
    is_summed: bool  # whether the total already holds the gradient
    parts: int

    def run(self, here: TaskContext, part: int, report: Report) -> bool:
        buffers, (start, stop) = here.buffers, here.chunks(part, self.parts)
        new, old = buffers.states[1 - self.state], buffers.states[self.state]
        terms = matrix(buffers.total, 1, here.parameters) if self.is_summed else buffers.terms
        report.totals[0] = here.engine[sum_and_update](
            new, buffers.norms, old, terms, self.hyperparameters, here.chunk_sum, start, stop
        )
        return True


class Score(NamedTuple):
    """The totals are the summed loss of one of the `validation_parts`, and how many characters it is for."""

    state: int
    share: float = 1.0  # With less, it scores only the start of each part.

    def ranges(self, here: TaskContext, part: int) -> tuple[Range, ...]:
        ranges, context = here.validation_parts[part], here.shape.context
        if self.share == 1:
            return ranges
        start, stop = ranges[0]
        length = math.ceil(self.share * sum(stop - start for start, stop in ranges) / context) * context
        return ((start, min(stop, start + max(1, length))),)

    def run(self, here: TaskContext, part: int, report: Report) -> bool:
        model = gpt.Model(here.shape, here.weights[self.state], dropout=0.0)
        for start, stop in self.ranges(here, part):
            loss, characters = here.scorer.score(model, here.validation, start, stop)
            report.totals[0] += loss
            report.totals[1] += characters
        return True
