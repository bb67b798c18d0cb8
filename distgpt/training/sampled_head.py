"""--negatives: a microbatch's gradient by sampled softmax. The model runs as it is, with a narrower head."""

from collections import Counter

from distgpt.data.batches import Text
from distgpt.engine.engines import Engine, allocate
from distgpt.model import gpt
from distgpt.model.activations import Batch, Workspace
from distgpt.model.kv_cache import KVCache
from distgpt.model.matrix import matrix
from distgpt.model.parameters import Shape, Weights
from distgpt.model.rng import FOR_NEGATIVES, fold_in
from distgpt.model.sampled_softmax import (
    Candidates,
    draw_candidates,
    gather_columns,
    gather_columns_backward,
    negative_chances,
    sampled_cross_entropy,
)

PASSAGES, PASSAGE_TOKENS = 512, 1024  # of the text, in which tokens are counted
UNSEEN = 0.5  # is added to each count, so that any token can be drawn


def token_counts(text: Text, vocabulary: int) -> list[float]:
    counts = Counter[int]()
    for start in range(0, text.length, max(PASSAGE_TOKENS, text.length // PASSAGES)):
        counts.update(text.tokens[start : start + PASSAGE_TOKENS])
    return [counts[token] + UNSEEN for token in range(vocabulary)]


class SampledHead:
    """One worker's copy of the head's columns for the candidates, and their gradient."""

    def __init__(self, engine: Engine, shape: Shape, text: Text, negatives: int, rows: int) -> None:
        """`rows` is the most that a batch has."""
        self.engine, self.shape = engine, shape
        self.candidates = Candidates(*(allocate(shape.vocabulary, item) for item in "fqqf"))
        for token, chance in enumerate(negative_chances(token_counts(text, shape.vocabulary), negatives)):
            self.candidates.chances[token] = chance
        self.head, self.d_head = (allocate(shape.width * shape.vocabulary) for _ in range(2))
        self.target_columns = allocate(rows, "q")

    def loss_and_backward(
        self, d_weights: Weights, add: bool, model: gpt.Model, batch: Batch, work: Workspace
    ) -> float:
        """As `gpt.loss` and then `gpt.backward`. The loss is an estimate."""
        engine, candidates = self.engine, self.candidates
        key = fold_in(FOR_NEGATIVES, batch.dropout_seeds[0])  # from the seed, the step and the window
        count = engine[draw_candidates](candidates, self.shape.vocabulary, batch.targets, batch.rows, key)
        head, d_head = (matrix(data, self.shape.width, count) for data in (self.head, self.d_head))
        logits = matrix(work.activations.logits.data, batch.rows, count)
        narrow = model._replace(weights=model.weights._replace(head=head))
        work = work._replace(activations=work.activations._replace(logits=logits, probabilities=logits))

        engine[gather_columns](head, model.weights.head, candidates.tokens)
        engine[gpt.forward](narrow, batch, work, KVCache(work.probabilities, 0))
        loss = engine[sampled_cross_entropy](logits, self.target_columns, batch.targets, candidates)
        batch = batch._replace(targets=self.target_columns)
        engine[gpt.backward](d_weights._replace(head=d_head), add, narrow, batch, work)
        engine[gather_columns_backward](d_weights.head, d_head, candidates.tokens, add)
        return loss
