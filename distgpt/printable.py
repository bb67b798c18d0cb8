"""Text from a corpus, a sample or a file's name, made safe to show in a terminal."""

import re

# Controls but for tab and newline, the marks that reorder a line, and the surrogates of undecodable names.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each character that a terminal would obey spelled out, as in \\x1b."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
