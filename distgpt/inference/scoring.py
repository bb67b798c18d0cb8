"""The loss on a whole stream: every character once, in consecutive windows, always in float32."""

from itertools import batched, pairwise

from distgpt.engine.engines import Engine, empty_batch
from distgpt.model.batch import Text, append_text, next_cut
from distgpt.model.gpt import Model, score
from distgpt.model.matrix import Floats
from distgpt.model.parameters import Shape
from distgpt.model.workspace import Plan, aligned_rows
from distgpt.text.corpus import Stream
from distgpt.text.vocabulary import Vocabulary

PIECE_ROWS = 256
PIECES_A_TASK = 32
FEWEST_SUBSET_TASKS = 64  # so that many workers can share a subset

Range = tuple[int, int]


def open_text(stream: Stream, vocabulary: Vocabulary) -> Text:
    newline = vocabulary.tokens.index("\n") if "\n" in vocabulary.tokens else -1
    return Text(stream.open(), stream.length, vocabulary.bos, newline)


def scoring_plan(shape: Shape) -> Plan:
    return Plan(aligned_rows(max(PIECE_ROWS, shape.context)), keeps_layers=False, keeps_maps=False)


def cut_text(
    engine: Engine, text: Text, start: int, stop: int, length: int, context: int
) -> list[tuple[int, int]]:
    """Ranges of at most `length` tokens that can be scored apart."""
    cuts = [start]
    while cuts[-1] < stop:
        cuts.append(min(stop, engine[next_cut](text, cuts[-1], length, context)))
    return list(pairwise(cuts))


def scoring_tasks(engine: Engine, text: Text, shape: Shape) -> list[tuple[int, int]]:
    """Ranges to share out. They follow from the text and the shape, so the loss is the same whoever helps."""
    return cut_text(engine, text, 0, text.length, PIECES_A_TASK * PIECE_ROWS + shape.context, shape.context)


def subset_tasks(engine: Engine, text: Text, shape: Shape, tokens: int) -> list[tuple[Range, ...]]:
    """Groups of short ranges, evenly spaced over the text, that have about `tokens` tokens in all.

    They follow from the arguments alone. Each token has the context that it has when all are scored.
    """
    pieces = cut_text(engine, text, 0, text.length, scoring_plan(shape).rows, shape.context)
    pieces = [(start, stop) for start, stop in pieces if stop - start > 1]  # A lone <EOS> has no loss.
    count = max(1, min(len(pieces), round(len(pieces) * tokens / text.length)))
    chosen = [pieces[(2 * i + 1) * len(pieces) // (2 * count)] for i in range(count)]
    return list(batched(chosen, max(1, min(PIECES_A_TASK, count // FEWEST_SUBSET_TASKS)), strict=False))


class Scorer:
    def __init__(self, engine: Engine, shape: Shape) -> None:
        self.engine, self.shape = engine, shape
        self.work = engine.workspace(shape, scoring_plan(shape))
        self.batch = empty_batch(self.work.plan.rows)

    def score(self, weights: Floats, text: Text, start: int, stop: int) -> tuple[float, int]:
        """The summed loss of a range, and how many tokens it is for."""
        engine, context = self.engine, self.shape.context
        loss, count = 0.0, 0
        for first, end in cut_text(engine, text, start, stop, self.work.plan.rows, context):
            if rows := engine[append_text](self.batch, 0, text, first, end - first, context, 0):
                loss += engine[score](
                    Model(self.shape, weights, 0.0), self.batch._replace(rows=rows), self.work
                )
                count += rows
        return loss, count
