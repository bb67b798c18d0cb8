"""One sample's tokens as text: whole characters, up to `--length` of them, and none from a `--stop` on."""

from codecs import utf_8_decode

from distgpt.data.vocabulary import Vocabulary
from distgpt.inference.stopping import StopFilter


class SampleText:
    def __init__(self, vocabulary: Vocabulary, overlap: str, length: int, stops: tuple[str, ...]) -> None:
        """The first token begins with `overlap`, which belongs to the prompt."""
        self.has_ended = False
        self._spellings, self._eos = vocabulary.spellings, vocabulary.eos
        self._skipped, self._room = len(overlap), length
        self._filter = StopFilter(stops) if stops else None
        self._unfinished = b""  # the first bytes of a character

    def feed(self, token: int) -> str:
        """The text that this token makes certain. Bytes that spell no character become U+FFFD."""
        is_last, spelled = token == self._eos, self._unfinished + self._spellings[token]
        text, used = utf_8_decode(spelled, "replace", is_last)
        text = text[self._skipped : self._skipped + self._room]
        self._unfinished, self._skipped = spelled[used:], 0
        self._room -= len(text)
        self.has_ended = is_last or not self._room
        if self._filter:
            text = self._filter.feed(text)
            self.has_ended |= self._filter.has_stopped
            if self.has_ended:
                text += self._filter.flush()
        return text
