"""The loss on a whole stream: every character once, in consecutive windows, always in float32."""

from itertools import batched, pairwise

from distgpt.data.batches import Text, append_text, next_boundary
from distgpt.data.stream import Stream
from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import Engine, empty_batch
from distgpt.model import gpt
from distgpt.model.activations import Capacity
from distgpt.model.gpt import Model
from distgpt.model.parameters import Shape

MICROBATCH_ROWS = 256
MICROBATCHES_PER_TASK = 32
MIN_SUBSET_TASKS = 64  # so that many workers can share a subset

Range = tuple[int, int]


def open_text(stream: Stream, vocabulary: Vocabulary) -> Text:
    return Text(stream.open(), stream.length, vocabulary.bos, vocabulary.ids.get("\n", -1))


def scoring_capacity(shape: Shape) -> Capacity:
    rows = -(-max(MICROBATCH_ROWS, shape.context) // 16) * 16
    return Capacity(rows, keeps_blocks=False, keeps_probabilities=False)


def split_text(
    engine: Engine, text: Text, start: int, stop: int, length: int, context: int
) -> list[tuple[int, int]]:
    """Ranges of at most `length` tokens that can be scored apart."""
    boundaries = [start]
    while boundaries[-1] < stop:
        boundaries.append(min(stop, engine[next_boundary](text, boundaries[-1], length, context)))
    return list(pairwise(boundaries))


def scoring_tasks(engine: Engine, text: Text, shape: Shape) -> list[tuple[int, int]]:
    """Ranges to share out. They follow from the text and the shape, so the loss is the same whoever helps."""
    return split_text(
        engine, text, 0, text.length, MICROBATCHES_PER_TASK * MICROBATCH_ROWS + shape.context, shape.context
    )


def subset_tasks(engine: Engine, text: Text, shape: Shape, tokens: int) -> list[tuple[Range, ...]]:
    """Groups of short ranges, evenly spaced over the text, that have about `tokens` tokens in all.

    They follow from the arguments alone. Each token has the context that it has when all are scored.
    """
    ranges = split_text(engine, text, 0, text.length, scoring_capacity(shape).rows, shape.context)
    ranges = [(start, stop) for start, stop in ranges if stop - start > 1]  # A lone <EOS> has no loss.
    count = max(1, min(len(ranges), round(len(ranges) * tokens / text.length)))
    chosen = [ranges[(2 * i + 1) * len(ranges) // (2 * count)] for i in range(count)]
    return list(batched(chosen, max(1, min(MICROBATCHES_PER_TASK, count // MIN_SUBSET_TASKS)), strict=False))


class Scorer:
    def __init__(self, engine: Engine, shape: Shape, vocabulary: Vocabulary) -> None:
        self.engine, self.capacity, self.vocabulary = engine.caching(), scoring_capacity(shape), vocabulary
        self.workspace_for = engine.workspaces(shape, self.capacity)
        self.batch = empty_batch(self.capacity.rows)

    def score(self, model: Model, text: Text, start: int, stop: int) -> tuple[float, int]:
        """The summed loss of a range, and how many characters it is for."""
        engine, context = self.engine, model.shape.context
        loss, count = 0.0, 0
        for first, end in split_text(engine, text, start, stop, self.capacity.rows, context):
            if rows := engine[append_text](self.batch, 0, text, first, end - first, context, 0):
                loss += engine[gpt.loss](model, self.batch._replace(rows=rows), self.workspace_for(rows))
                count += self.vocabulary.characters_in(self.batch.targets[:rows])
        return loss, count
