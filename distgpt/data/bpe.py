"""Byte-pair encoding with a given list of tokens, by sentencepiece.

A text starts as its characters. The two neighbours that spell the earliest token of the list are merged,
again and again, until no two spell any. A character that is not a token becomes its UTF-8 bytes.
"""

__lazy_modules__ = ["sentencepiece"]

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

import sentencepiece

from distgpt.errors import InputError

MARKER_COUNT = 2  # The list begins with the markers,
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))  # then has these,
FIRST_LEARNT = MARKER_COUNT + len(BYTE_TOKENS)  # and then what was learnt from a text.
SPACE = "\u2581"  # as SentencePiece spells it. No token holds this character itself.

PIECE = 2_000  # characters. Longer pieces take more time for each character.
LONGEST_PIECE = 1 << 20

# Piece types and the model type of sentencepiece_model.proto.
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6
_BPE = 2


class BytePairEncoder:
    def __init__(self, tokens: Sequence[str]) -> None:
        self._neighbours = {a + b for token in tokens[FIRST_LEARNT:] for a, b in pairwise(token)}
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=_model_proto(tokens))

    def can_cut(self, text: str, place: int) -> bool:
        """Whether no token can hold the characters on both sides of `place`."""
        return text[place - 1 : place + 1] not in self._neighbours

    def pieces(self, chunks: Iterable[str], size: int = PIECE) -> Iterator[str]:
        """The same text in pieces of about `size` characters, whose tokens are those of the whole.

        Where the chunks end makes no difference. To bound memory, `LONGEST_PIECE` characters that offer no
        place to cut, such as one letter repeated, are cut all the same.
        """
        text, place = "", size
        for chunk in chunks:
            text, start = text + chunk, 0
            while place < len(text):
                if self.can_cut(text, place) or place - start >= LONGEST_PIECE:
                    yield text[start:place]
                    start, place = place, place + size
                else:
                    place += 1
            text, place = text[start:], place - start
        if text:
            yield text

    def encode(self, texts: Sequence[str], threads: int) -> list[array[int]]:
        """The 16-bit ids of each text."""
        cut = [list(self.pieces([text])) if len(text) > 2 * PIECE else [text] for text in texts]
        try:
            spelled = [piece.encode() for pieces in cut for piece in pieces]
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text holds {error.object[error.start]!r}, which is not a character."
            ) from None
        encoded = iter(self._processor.encode(spelled, num_threads=threads) if spelled else ())
        result = [array("H") for _ in texts]
        for ids, pieces in zip(result, cut, strict=True):
            for piece in islice(encoded, len(pieces)):
                ids.fromlist(piece)
        return result


def _model_proto(tokens: Sequence[str]) -> bytes:
    """The tokens as a sentencepiece model. Building it here lets a checkpoint hold a plain list."""
    # The model needs a piece for unknown text, which byte fallback never uses: the first marker serves.
    kinds = [_UNKNOWN, _CONTROL, *[_BYTE] * len(BYTE_TOKENS), *[_NORMAL] * (len(tokens) - FIRST_LEARNT)]
    pieces = (
        _field(1, token.encode()) + _field(2, float(-index)) + _field(3, kind)  # piece, score, type
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
    )
    trainer_spec = _field(3, _BPE) + _field(35, True)  # model_type, byte_fallback
    # add_dummy_prefix, remove_extra_whitespaces and escape_whitespaces would each change the text.
    normalizer_spec = _field(3, False) + _field(4, False) + _field(5, False)
    return (
        b"".join(_field(1, piece) for piece in pieces) + _field(2, trainer_spec) + _field(3, normalizer_spec)
    )


def _field(number: int, value: int | float | bytes) -> bytes:
    """One field in the wire format of Protocol Buffers."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
