"""The baseline: a character 5-gram model, interpolated as Witten and Bell proposed.

    P(c | h) = (count(h c) + kinds(h) P(c | h without its first character)) / (count(h) + kinds(h))

`kinds` is how many different characters have followed the history h. The recursion ends in the uniform
distribution. Like the GPT, the model predicts <EOS> but never <BOS>, and sees nothing before a <BOS>.
"""

import codecs
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from distgpt.data.stream import BOS_SIGN, EOS_SIGN, Stream, ids_as_str
from distgpt.data.vocabulary import Vocabulary

ORDER = 5
BLOCK = 20_000  # tokens
# Fitting stops at either limit. The first bounds its time, and the second its memory.
MAX_TOKENS = 5_000_000
MAX_GRAMS = 500_000


class Ngram:
    def __init__(self, training: Stream, vocabulary: Vocabulary) -> None:
        self._characters = vocabulary
        self._bos, self._uniform = chr(vocabulary.bos), 1 / (len(vocabulary) - 1)
        tokens, starts = training.open(), list(range(0, training.length, BLOCK))
        random.Random(0).shuffle(starts)  # If it has to stop early, it has seen all parts of the text.
        longest: Counter[str] = Counter()
        for start in starts[: MAX_TOKENS // BLOCK]:
            if len(longest) < MAX_GRAMS:
                before = ids_as_str(tokens[max(0, start - ORDER + 1) : start])
                longest.update(self._grams(before, ids_as_str(tokens[start : start + BLOCK])))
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

    def loss(self, stream: Stream, subwords: Vocabulary | None = None) -> float:
        """In nats a character, over the same characters as the GPT's. The stream may be of `subwords`."""
        waiting, before, loss, scored = Counter[str](), "", 0.0, 0
        blocks = self._spelled_out(stream, subwords) if subwords else stream.chunks(BLOCK)
        for block in chain(blocks, [None]):
            if block:
                waiting.update(self._grams(before, block))
                before = (before + block)[1 - ORDER :]
            if len(waiting) >= MAX_GRAMS or block is None:
                for gram, count in waiting.items():
                    if gram := self._within_document(gram):
                        loss -= count * math.log(self.probability(gram))
                        scored += count
                waiting.clear()
        return loss / scored

    def _spelled_out(self, stream: Stream, subwords: Vocabulary) -> Iterator[str]:
        """Its blocks as ids of characters. All that the training text lacks share an id that has no count."""
        characters, spellings = self._characters, list(subwords.spellings)
        spellings[subwords.bos], spellings[subwords.eos] = BOS_SIGN.encode(), EOS_SIGN.encode()
        known = characters.ids | {BOS_SIGN: characters.bos, EOS_SIGN: characters.eos}
        ids = defaultdict(
            lambda: len(characters), {ord(c): index for c, index in known.items() if len(c) == 1}
        )
        spelled = (b"".join([spellings[ord(token)] for token in chunk]) for chunk in stream.chunks(BLOCK))
        return (text.translate(ids) for text in codecs.iterdecode(spelled, "utf-8"))

    def _grams(self, before: str, block: str) -> list[str]:
        """For each token of a block, the `ORDER` tokens that end with it."""
        text = before.rjust(ORDER - 1, self._bos) + block
        return [text[i : i + ORDER] for i in range(len(block))]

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
