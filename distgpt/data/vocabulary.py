"""The list of tokens that a model knows. A token's id is its place in the list."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from distgpt.data.bpe import BYTE_TOKENS, FIRST_LEARNT, MARKER_COUNT, PIECE, SPACE, BytePairEncoder
from distgpt.errors import InputError
from distgpt.settings import MAX_TOKENS
from distgpt.system.machine import usable_cores

# No text is encoded as these two, even if it spells them.
BOS = "<BOS>"
EOS = "<EOS>"
LONGEST_SUBWORD = 64  # characters
SURROGATE = re.compile("[\ud800-\udfff]")  # Python can hold one, but it is no character and has no UTF-8.


@dataclass(frozen=True)
class Vocabulary:
    """Single characters or sub-words, and the two markers that begin and end a document.

    Sub-words are listed as `bpe.py` describes. They can spell any text.
    """

    tokens: tuple[str, ...]
    is_subword: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", tuple(self.tokens))  # JSON gives a list.
        if len(self.tokens) > MAX_TOKENS:
            raise InputError(
                f"The vocabulary would have {len(self.tokens):,} tokens, and the limit is {MAX_TOKENS:,}. "
                "Remove the rarest characters from the text."
            )
        if self.is_subword:
            _check_subwords(self.tokens)
        else:
            _check_characters(self.tokens)
        for token, count in Counter(self.tokens).items():
            if count > 1:
                raise InputError(f"The vocabulary holds {token!r} more than once.")
        for marker in (BOS, EOS):
            if marker not in self.tokens:
                raise InputError(f"The vocabulary lacks {marker}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.tokens, self.is_subword)  # Without the cached properties.

    def stored(self) -> list[str] | dict[str, list[str]]:
        """As JSON data."""
        return {"bpe": list(self.tokens)} if self.is_subword else list(self.tokens)

    @classmethod
    def from_stored(cls, data: Any) -> Vocabulary:
        match data:
            case [*tokens]:
                return cls(tuple(tokens))
            case {"bpe": [*tokens], **others} if not others:
                return cls(tuple(tokens), is_subword=True)
        raise InputError("The vocabulary is neither a list of characters nor a list of sub-words.")

    @classmethod
    def of(cls, characters: Iterable[str]) -> Vocabulary:
        """A new vocabulary: the distinct characters in order, then the markers."""
        return cls((*sorted(set(characters)), BOS, EOS))

    def extended(self, characters: Iterable[str]) -> Vocabulary:
        """Add new characters at the end, so that the ids a model has learnt keep their meaning."""
        if self.is_subword:
            return self
        return Vocabulary((*self.tokens, *sorted(set(characters).difference(self.tokens))))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @property
    def bos(self) -> int:
        return self.ids[BOS]

    @property
    def eos(self) -> int:
        return self.ids[EOS]

    @cached_property
    def spellings(self) -> tuple[bytes, ...]:
        """Each token's text in UTF-8. A marker has none, and a byte token may be a part of a character."""
        spellings = [b"" if token in (BOS, EOS) else token.encode() for token in self.tokens]
        if self.is_subword:
            spellings[MARKER_COUNT:FIRST_LEARNT] = (bytes([byte]) for byte in range(len(BYTE_TOKENS)))
        return tuple(spellings)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Each token's text, for people. A marker or a part of a character keeps its name, such as <0xC3>."""
        return tuple(
            spelling.decode() if len(spelling) == 1 and spelling.isascii() else token
            for token, spelling in zip(self.tokens, self.spellings, strict=True)
        )

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The characters that each token counts for in a loss: those that begin in it, or 1 for a marker."""
        return tuple(
            sum(not 0x80 <= byte < 0xC0 for byte in spelling) if spelling else 1
            for spelling in self.spellings
        )

    def characters_in(self, ids: Sequence[int]) -> int:
        """The sum of their `lengths`."""
        return sum(map(self.lengths.__getitem__, ids)) if self.is_subword else len(ids)

    @cached_property
    def _encoder(self) -> BytePairEncoder:
        return BytePairEncoder(self.tokens)

    def unknown_in(self, text: str) -> int:
        """How many of its characters cannot be encoded. For sub-words, those are lone surrogates."""
        if self.is_subword:
            return len(SURROGATE.findall(text))
        return 0 if self.ids.keys() >= set(text) else sum(character not in self.ids for character in text)

    def encode(self, text: str) -> list[int]:
        """The ids of the text's tokens, with no markers."""
        if self.is_subword:
            return self._encoder.encode([text], 1)[0].tolist()
        try:
            return list(map(self.ids.__getitem__, text))
        except KeyError:
            unknown = [character for character in dict.fromkeys(text) if character not in self.ids]
            raise InputError(
                f"The model's vocabulary lacks {_name(unknown)}. Use only characters of its training text."
            ) from None

    def encode_many(self, texts: Sequence[str], threads: int | None = None) -> list[array[int]]:
        """As `encode` for each text, in 16 bits. Sub-words are found on all cores, also within one text."""
        if self.is_subword:
            return self._encoder.encode(texts, threads or usable_cores())
        ids = array("H", self.encode("".join(texts)))  # Quicker than a call for each short text.
        return [ids[start:stop] for start, stop in pairwise(accumulate(map(len, texts), initial=0))]

    def pieces(self, chunks: Iterable[str], size: int = PIECE) -> Iterator[str]:
        """One text that arrives in chunks, cut anew so that its pieces can be encoded apart."""
        return self._encoder.pieces(chunks, size) if self.is_subword else iter(chunks)

    def decode(self, ids: Iterable[int]) -> str:
        """The text that the ids spell, without the markers. Bytes that spell no character become U+FFFD."""
        return b"".join(map(self.spellings.__getitem__, ids)).decode(errors="replace")


def _check_characters(tokens: Sequence[object]) -> None:
    for token in tokens:
        if token not in (BOS, EOS) and not _is_text(token, 1):
            raise InputError(f"The vocabulary holds {token!r:.80}, which is not one Unicode character.")


def _check_subwords(tokens: tuple[str, ...]) -> None:
    if tokens[:FIRST_LEARNT] != (BOS, EOS, *BYTE_TOKENS):
        raise InputError("The vocabulary does not begin with the markers and the 256 bytes.")
    for token in tokens[FIRST_LEARNT:]:
        if not _is_text(token, LONGEST_SUBWORD) or "\0" in token or SPACE in token:
            raise InputError(f"The vocabulary holds {token!r:.80}, which cannot be a sub-word.")


def _is_text(token: object, longest: int) -> bool:
    return isinstance(token, str) and 1 <= len(token) <= longest and not SURROGATE.search(token)


def _name(characters: Sequence[str], most: int = 10) -> str:
    """Code points tell apart characters that look alike, or like nothing."""
    names = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters[:most])
    return names if len(characters) <= most else f"{names} and {len(characters) - most:,} more"
