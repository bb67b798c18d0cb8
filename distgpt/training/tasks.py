"""What a worker can be asked to do. No task writes a buffer that it reads, so any can be run again.

`state` is the index of one of the two optimizer states in the shared buffers.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

from distgpt.data.batches import golden_ratio_starts, load_windows, random_starts
from distgpt.data.windows import EvenWindows
from distgpt.engine.engines import allocate, empty_batch
from distgpt.engine.packed_weights import PackedWeights
from distgpt.inference.scoring import Range, Scorer, open_text
from distgpt.model import gpt
from distgpt.model.activations import Batch, Workspace
from distgpt.model.matrix import matrix, row
from distgpt.model.parameters import Weights, parameter_count, weights_in
from distgpt.optim.adam import CHUNK, Hyperparameters, sum_and_update, sum_gradients
from distgpt.training.job import Job, microbatch_windows, training_capacity
from distgpt.training.shared import Buffers, SharedBytes


class TaskContext:
    """One process's views of the shared buffers, and its private memory."""

    def __init__(self, job: Job, memory: SharedBytes) -> None:
        self.job, self.settings, self.shape, self.engine = job, job.settings, job.shape, job.engine.caching()
        self.buffers = Buffers(memory, parameter_count(self.shape), job.settings.shards, job.place)
        self.shards = job.place.part(job.settings.shards)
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

    @cached_property
    def workspace_for(self) -> Callable[[int], Workspace]:
        capacity = training_capacity(self.settings)
        copies = [copy for packed in self.packed_weights for copy in packed.copies]
        return self.engine.workspaces(self.shape, capacity, self.settings.precision, prepacked=copies)

    @cached_property
    def packed_weights(self) -> list[PackedWeights]:
        """For each state. They borrow the other state's memory, which is free until the step's update."""
        return [
            PackedWeights(self.engine, state.weights, self.shape, self.settings.precision, spare)
            for state, spare in zip(self.buffers.states, reversed(self.buffers.state_memory), strict=True)
        ]

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.engine, self.shape, self.job.corpus.vocabulary)

    def gradient_of(self, shard: int) -> Weights:
        if shard not in self.gradients:
            self.gradients[shard] = weights_in(row(self.buffers.slots, shard - self.shards.start), self.shape)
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


class Task[Result](Protocol):
    def run(self, here: TaskContext) -> Result: ...


class PackWeights(NamedTuple):
    """Overwrite a part of the packed weights, which every shard's gradient then reads."""

    state: int
    part: int
    parts: int

    def run(self, here: TaskContext) -> None:
        here.packed_weights[self.state].pack(self.part, self.parts)


class ComputeGradient(NamedTuple):
    """Overwrite a shard's slot with the gradient of its summed loss.

    Returns that loss, its tokens, and the characters that they stand for.
    """

    state: int
    step: int
    context_divisor: int  # While the context grows, so many short windows take the place of each full one.
    shard: int

    def run(self, here: TaskContext) -> tuple[float, int, int]:
        model, gradient = here.models[self.state], here.gradient_of(self.shard)
        windows, microbatch = (
            here.settings.batch * self.context_divisor,
            here.microbatch * self.context_divisor,
        )
        start, stop = (windows * shard // here.settings.shards for shard in (self.shard, self.shard + 1))
        loss, tokens, characters = 0.0, 0, 0
        for first in range(start, stop, microbatch):
            batch = here.load_batch(self.step, self.context_divisor, first, min(microbatch, stop - first))
            if batch.rows:  # Otherwise each window was a lone <EOS>, which has nothing to predict.
                work = here.workspace_for(batch.rows)
                loss += here.engine[gpt.loss](model, batch, work)
                here.engine[gpt.backward](gradient, tokens > 0, model, batch, work)
                tokens += batch.rows
                characters += here.job.corpus.vocabulary.characters_in(batch.targets[: batch.rows])
        if not tokens:
            gradient.flat[:] = allocate(len(gradient.flat))
        return loss, tokens, characters


class SumGradients(NamedTuple):
    """Overwrite a range of the total with the whole gradient, or with this rank's part, to be sent out."""

    own_shards_only: bool
    start: int
    stop: int

    def run(self, here: TaskContext) -> None:
        buffers = here.buffers
        terms = buffers.slots if self.own_shards_only else buffers.terms
        here.engine[sum_gradients](buffers.total, buffers.norms, terms, self.start, self.stop)


class Update(NamedTuple):
    """Overwrite a range of the other state with Adam's step. Returns the new weights' sum of squares."""

    state: int
    hyperparameters: Hyperparameters
    is_summed: bool  # whether the total already holds the gradient
    start: int
    stop: int

    def run(self, here: TaskContext) -> float:
        buffers = here.buffers
        new, old = buffers.states[1 - self.state], buffers.states[self.state]
        terms = matrix(buffers.total, 1, buffers.terms.cols) if self.is_summed else buffers.terms
        return here.engine[sum_and_update](
            new, buffers.norms, old, terms, self.hyperparameters, here.chunk_sum, self.start, self.stop
        )


class Score(NamedTuple):
    """Returns the summed loss of some ranges of the held-out text, and how many characters it is for."""

    state: int
    ranges: tuple[Range, ...]

    def run(self, here: TaskContext) -> tuple[float, int]:
        model = gpt.Model(here.shape, here.weights[self.state], dropout=0.0)
        scores = [here.scorer.score(model, here.validation, *part) for part in self.ranges]
        return sum(loss for loss, _ in scores), sum(count for _, count in scores)
