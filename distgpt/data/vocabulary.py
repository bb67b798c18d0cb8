"""The list of tokens that a model knows. A token's id is its place in the list."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from distgpt.errors import InputError

# Every other token is one character, so no text can spell these two.
BOS = "<BOS>"
EOS = "<EOS>"
MAX_TOKENS = 65_535  # Ids are stored in 16 bits.


@dataclass(frozen=True)
class Vocabulary:
    """Single characters, and the two markers that begin and end a document."""

    tokens: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", tuple(self.tokens))  # JSON gives a list.
        if len(self.tokens) > MAX_TOKENS:
            raise InputError(
                f"The vocabulary would have {len(self.tokens):,} tokens, and the limit is {MAX_TOKENS:,}. "
                "Remove the rarest characters from the text."
            )
        for token in self.tokens:
            if token not in (BOS, EOS) and not _is_character(token):
                raise InputError(f"The vocabulary holds {token!r}, which is not one Unicode character.")
        for token, count in Counter(self.tokens).items():
            if count > 1:
                raise InputError(f"The vocabulary holds {token!r} more than once.")
        for marker in (BOS, EOS):
            if marker not in self.tokens:
                raise InputError(f"The vocabulary lacks {marker}.")

    @classmethod
    def of(cls, characters: Iterable[str]) -> Vocabulary:
        """A new vocabulary: the distinct characters in order, then the markers."""
        return cls((*sorted(set(characters)), BOS, EOS))

    def extended(self, characters: Iterable[str]) -> Vocabulary:
        """Add new characters at the end, so that the ids a model has learnt keep their meaning."""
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

    def encode(self, text: str) -> list[int]:
        """The id of each character, with no markers."""
        unknown = [character for character in dict.fromkeys(text) if character not in self.ids]
        if unknown:
            raise InputError(
                f"The model's vocabulary lacks {_name(unknown)}. Use only characters of its training text."
            )
        return [self.ids[character] for character in text]

    def decode(self, ids: Iterable[int]) -> str:
        """The text that the ids spell, without the markers."""
        tokens = (self.tokens[index] for index in ids)
        return "".join(token for token in tokens if token not in (BOS, EOS))


def _is_character(token: object) -> bool:
    return isinstance(token, str) and len(token) == 1 and not "\ud800" <= token <= "\udfff"


def _name(characters: Sequence[str], most: int = 10) -> str:
    """Code points tell apart characters that look alike, or like nothing."""
    names = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in characters[:most])
    return names if len(characters) <= most else f"{names} and {len(characters) - most:,} more"
