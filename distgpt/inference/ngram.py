"""The baseline: a character 5-gram model, interpolated as Witten and Bell proposed.

    P(c | h) = (count(h c) + kinds(h) P(c | h without its first character)) / (count(h) + kinds(h))

`kinds` is how many different characters have followed the history h. The recursion ends in the uniform
distribution. Like the GPT, the model predicts <EOS> but never <BOS>, and sees nothing before a <BOS>.
"""

import math
import random
from collections import Counter

from distgpt.data.stream import Stream, ids_as_str
from distgpt.data.vocabulary import Vocabulary

ORDER = 5
BLOCK = 20_000  # tokens
# Fitting stops at either limit. The first bounds its time, and the second its memory.
MAX_TOKENS = 5_000_000
MAX_GRAMS = 500_000


class Ngram:
    def __init__(self, training: Stream, vocabulary: Vocabulary) -> None:
        self._bos, self._uniform = chr(vocabulary.bos), 1 / (len(vocabulary) - 1)
        tokens, starts = training.open(), list(range(0, training.length, BLOCK))
        random.Random(0).shuffle(starts)  # If it has to stop early, it has seen all parts of the text.
        longest: Counter[str] = Counter()
        for start in starts[: MAX_TOKENS // BLOCK]:
            if len(longest) < MAX_GRAMS:
                longest.update(self._grams(tokens, start))
        self.share = longest.total() / training.length  # of the text that it was fitted on

        by_length: list[dict[str, int]] = [{} for _ in range(ORDER + 1)]
        for gram, count in longest.items():
            if gram := self._within_document(gram):
                by_length[len(gram)][gram] = by_length[len(gram)].get(gram, 0) + count
        del longest
        self._counts = by_length
        self._histories: dict[str, tuple[int, int]] = {}  # their count and kinds
        for length in range(ORDER, 0, -1):
            shorter = by_length[length - 1]
            for gram, count in by_length[length].items():
                total, kinds = self._histories.get(gram[:-1], (0, 0))
                self._histories[gram[:-1]] = total + count, kinds + 1
                shorter[gram[1:]] = shorter.get(gram[1:], 0) + count

    def probability(self, gram: str) -> float:
        """Of its last token, after the others."""
        result = self._uniform
        for length in range(1, len(gram) + 1):
            total, kinds = self._histories.get(gram[-length:-1], (0, 0))
            if not total:
                break
            result = (self._counts[length].get(gram[-length:], 0) + kinds * result) / (total + kinds)
        return result

    def loss(self, stream: Stream) -> float:
        """In nats a character, over the same tokens as the GPT's."""
        tokens, waiting = stream.open(), Counter[str]()
        loss, scored = 0.0, 0
        for start in range(0, stream.length, BLOCK):
            waiting.update(self._grams(tokens, start))
            if len(waiting) >= MAX_GRAMS or start + BLOCK >= stream.length:
                for gram, count in waiting.items():
                    if gram := self._within_document(gram):
                        loss -= count * math.log(self.probability(gram))
                        scored += count
                waiting.clear()
        return loss / scored

    def _grams(self, tokens: memoryview, start: int) -> list[str]:
        """For each token of a block, the `ORDER` tokens that end with it."""
        text = ids_as_str(tokens[start - ORDER + 1 if start else 0 : start + BLOCK])
        text = text if start else self._bos * (ORDER - 1) + text
        return [text[i : i + ORDER] for i in range(len(text) - ORDER + 1)]

    def _within_document(self, gram: str) -> str:
        """From its last <BOS> on. Empty if that is the token to predict."""
        return "" if gram[-1] == self._bos else gram[max(0, gram.rfind(self._bos)) :]


def comparison(loss: float, ngram_loss: float, share: float) -> str:
    """A sentence for people."""
    text = "the training text" if share == 1 else f"{100 * share:.3g}% of the training text"
    verdict = "better" if loss < ngram_loss else "worse"
    return (
        f"A {ORDER}-gram fitted on {text} gets {ngram_loss:.4f}: "
        f"the model is {abs(loss - ngram_loss):.4f} {verdict}."
    )
