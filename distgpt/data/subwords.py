"""Learning sub-word tokens from a sample of text."""

__lazy_modules__ = ["sentencepiece"]

import io
import re
from collections import Counter
from collections.abc import Iterable

import sentencepiece

from distgpt.data.bpe import BYTE_TOKENS, FIRST_LEARNT, PIECE, SPACE
from distgpt.data.vocabulary import BOS, EOS, SURROGATE, Vocabulary
from distgpt.errors import InputError
from distgpt.settings import MAX_TOKENS, MIN_SUBWORDS
from distgpt.system.machine import usable_cores

ALPHABET_SHARE = 0.75  # of the other places, at most, go to single characters
RARITY = 50  # A character that is this many times rarer than the average token is spelled in bytes.

# sentencepiece learns no token with a tab, so it gets a carriage return in the tab's place.
_TAB = "\r"
_RESERVED = f"\0{_TAB}{SPACE}\u2585"  # The last is its sign for an unknown character.


def learn_subwords(texts: Iterable[str], size: int) -> Vocabulary:
    """A vocabulary of `size` tokens, or fewer if the texts cannot fill it. It depends on nothing else."""
    if not MIN_SUBWORDS <= size <= MAX_TOKENS:
        raise InputError(f"There can be {MIN_SUBWORDS} to {MAX_TOKENS:,} sub-word tokens, not {size:,}.")
    pieces = [text[start : start + PIECE] for text in texts for start in range(0, len(text), PIECE)]
    alphabet = _alphabet(pieces, size)
    merged = _merged_tokens(pieces, alphabet, size - FIRST_LEARNT - len(alphabet))
    return Vocabulary((BOS, EOS, *BYTE_TOKENS, *merged, *alphabet), is_subword=True)


def _alphabet(pieces: list[str], size: int) -> list[str]:
    """The characters that get a token of their own, commonest first."""
    counts = Counter[str]()
    for piece in pieces:
        counts.update(piece)
    least = counts.total() / (RARITY * size)
    common = [c for c in counts if counts[c] >= least and c not in _RESERVED and not SURROGATE.match(c)]
    common.sort(key=lambda character: (-counts[character], character))
    alphabet = common[: int(ALPHABET_SHARE * (size - FIRST_LEARNT))]
    return alphabet if " " in alphabet else [*alphabet, " "]  # llama.cpp cannot spell a space in bytes.


def _merged_tokens(pieces: list[str], alphabet: list[str], count: int) -> list[str]:
    """At most `count` tokens of several characters, in the order in which they were merged."""
    spelled = re.compile(f"[{re.escape(''.join(alphabet))}]+")
    runs = [run.replace("\t", _TAB) for piece in pieces for run in spelled.findall(piece)]
    if not runs:
        return []
    # The trainer strips line ends from each sentence. A digit protects them, and merges with nothing.
    sentences = (f"{run}0" for run in runs)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences,
        model_writer=model,
        model_type="bpe",
        vocab_size=count + len({*alphabet, "0"}) + 1,  # One is its unknown token.
        hard_vocab_limit=False,
        bos_id=-1,
        eos_id=-1,
        character_coverage=1.0,
        max_sentence_length=4 * PIECE + 1,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=usable_cores(),
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = (learnt.id_to_piece(index) for index in range(1, learnt.get_piece_size()))
    return [token.replace(SPACE, " ").replace(_TAB, "\t") for token in tokens if len(token) > 1][:count]
