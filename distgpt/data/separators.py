"""Plain text in which a line such as <|endoftext|> ends each document."""

import re
from collections.abc import Iterable, Iterator

from distgpt.data.normalize import normalize
from distgpt.data.options import TextOptions
from distgpt.data.reading import END

MAX_PADDING = 100  # spaces or tabs on either side of a separator
MAX_BLANK = 1 << 20  # A document that opens with more white space than this is kept, to bound the memory.


def separator_of(options: TextOptions) -> str:
    """As normalised text spells it, or "" if there is none."""
    return "" if options.old_split else normalize(options.separator, options.clean).strip()


def mark_separators(chunks: Iterable[str], separator: str) -> Iterator[str]:
    """Replace each separator's line with END. The text must end in a newline."""
    if not separator:
        yield from chunks
        return
    padding = f"[ \\t]{{0,{MAX_PADDING}}}"
    line = re.compile(f"^{padding}{re.escape(separator)}{padding}\n", re.MULTILINE)
    longest = len(separator) + 2 * MAX_PADDING
    held, in_long_line = "", False
    for chunk in chunks:
        text = held + chunk
        start = (text.find("\n") + 1 or len(text)) if in_long_line else 0
        stop = text.rfind("\n") + 1
        in_long_line = len(text) - stop > longest or (in_long_line and not stop)
        text, held = (text, "") if in_long_line else (text[:stop], text[stop:])
        yield text[:start] + line.sub(END, text[start:]) if separator in text else text


def without_blank_documents(chunks: Iterable[str]) -> Iterator[str]:
    """Also ends the last document."""
    blank, is_open = "", False  # the white space that the current document has begun with
    for chunk in chunks:
        *ended, rest = (blank + chunk).split(END)
        kept = [text + END for index, text in enumerate(ended) if text.strip() or (is_open and not index)]
        is_open = (is_open and not ended) or bool(rest.strip()) or len(rest) > MAX_BLANK
        blank = "" if is_open else rest
        if text := "".join(kept) + (rest if is_open else ""):
            yield text
    if is_open:
        yield END
