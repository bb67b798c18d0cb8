"""--negatives: running sampled softmax, with the counts that it draws by and the memory for a draw."""

from collections import Counter
from collections.abc import Sequence

from distgpt.data.batches import Text
from distgpt.engine.engines import Engine, allocate
from distgpt.model import gpt
from distgpt.model.activations import Batch, Workspace
from distgpt.model.kv_cache import KVCache
from distgpt.model.parameters import Weights
from distgpt.model.rng import FOR_NEGATIVES, fold_in, uniform
from distgpt.model.sampled_softmax import ROWS_PER_DRAW, Negatives, sampled_head

PASSAGES, PASSAGE_TOKENS = 512, 1024  # of the text, in which tokens are counted
UNSEEN = 0.5  # is added to each count, so that any token can be drawn


def token_counts(text: Text, vocabulary: int) -> list[float]:
    counts = Counter[int]()
    for start in range(0, text.length, max(PASSAGE_TOKENS, text.length // PASSAGES)):
        counts.update(text.tokens[start : start + PASSAGE_TOKENS])
    return [counts[token] + UNSEEN for token in range(vocabulary)]


def allocate_negatives(chances: Sequence[float], width: int, seed: int, item: str = "f") -> Negatives:
    vocabulary, key = len(chances), fold_in(seed, FOR_NEGATIVES)
    negatives = Negatives(
        chances=allocate(vocabulary, item),
        phases=allocate(vocabulary, item),
        columns=allocate(vocabulary, "q"),
        tokens=allocate(vocabulary, "q"),
        corrections=allocate(vocabulary, item),
        target_columns=allocate(ROWS_PER_DRAW, "q"),
        head=allocate(width * (vocabulary + 15), item),  # Its rows are padded to whole cache lines.
        d_head=allocate(width * (vocabulary + 15), item),
    )
    for token, chance in enumerate(chances):
        negatives.chances[token], negatives.phases[token] = chance, uniform(fold_in(key, token))
    return negatives


def sampled_loss_and_backward(
    engine: Engine, d_weights: Weights, add: bool, model: gpt.Model, batch: Batch, work: Workspace,
    negatives: Negatives, draw: int,
) -> float:  # fmt: skip
    """In place of `gpt.loss` and then `gpt.backward`."""
    engine[gpt.forward_to_head](model, batch, work, KVCache(work.probabilities, 0))
    loss = engine[sampled_head](d_weights, add, model, batch, work, negatives, draw)
    engine[gpt.backward_from_head](d_weights, add, model, batch, work)
    return loss
