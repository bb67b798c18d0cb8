"""One spelling for text that looks the same, so that the model need not learn several."""

import io
import re
import unicodedata
from collections.abc import Iterable, Iterator

_LINE_ENDINGS = ("\r\n", "\r", "\x85", "\u2028", "\u2029")
_BYTE_ORDER_MARK = "\ufeff"  # Joining files leaves it in the middle of a text.

# What --clean writes, and for which characters.
_PLAIN = {
    '"': "“”„‟«»",
    "'": "‘’‚‛‹›",
    "-": "‐‑‒–—―−",
    "...": "…",
    " ": "\t\xa0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000",
}
# In this order, so that ". . . ." is one run by the time that runs are shortened.
_TIDY = (
    (re.compile(r"  +"), " "),
    (re.compile(r" (?=[,.;:!?])"), ""),
    (re.compile(r"\.\.\.\.+"), "..."),
    (re.compile(r"([!?][!?])[!?]+"), r"\1"),
)

# How far back new text can change normalised text. The rules above reach three characters, and NFC
# reaches over the accents of one letter.
_REACH = 1024


def normalize(text: str, clean: bool) -> str:
    """Make every line ending "\\n" and compose accents (NFC). With `clean`, also simplify typography."""
    for ending in _LINE_ENDINGS:
        text = text.replace(ending, "\n")
    text = unicodedata.normalize("NFC", text.replace(_BYTE_ORDER_MARK, ""))
    if clean:
        for plain, typographic in _PLAIN.items():
            for character in typographic:
                text = text.replace(character, plain)
        for pattern, replacement in _TIDY:
            text = pattern.sub(replacement, text)
    return text


def normalize_chunks(chunks: Iterable[str], clean: bool) -> Iterator[str]:
    """Normalise a text that arrives in pieces. Where it was cut makes no difference.

    Normalising twice does no harm, so the end of each piece is held back and done again with the next.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)  # Keeps "\r" until it sees what follows.
    held = ""
    for chunk in chunks:
        text = normalize(held + newlines.decode(chunk), clean)
        ready, held = text[:-_REACH], text[-_REACH:]
        if ready:
            yield ready
    if rest := held + newlines.decode("", final=True):
        yield rest
