"""The choices that decide which tokens a set of files becomes."""

import codecs
from dataclasses import dataclass

import webencodings

from distgpt.data.fields import TextFields
from distgpt.errors import InputError
from distgpt.settings import HOLDOUTS

# Python has these codecs, but webencodings takes UTF-32's mark for UTF-16's, and the rest are not for files.
_UNSUITABLE = ("utf-32", "utf-7", "idna", "punycode", "unicode-escape", "raw-unicode-escape")


@dataclass(frozen=True)
class TextOptions:
    lines: bool = False
    """Each line that is not blank is a document. Otherwise each file is one."""
    encoding: str = "utf-8"
    """For files that have no byte order mark."""
    field: str | None = None
    """The field of a record that holds its text. By default `text`, or the only one."""
    template: str | None = None
    """Makes a record's text from several fields, each named in braces."""
    separator: str = "<|endoftext|>"
    """In plain text, a line that is just this ends a document. With "", none does."""
    raw: bool = False
    """Files of records are read as plain text."""
    clean: bool = False
    """Simplify quotes, dashes, spaces and runs of punctuation."""
    holdout: str = "spread"
    """Which part of a file is kept for validation. With `lines`, a hash of each line decides instead."""
    old_split: bool = False
    """For runs that began in format 1 or 2: repeats stay, and short files are cut like long ones.

    Each file is one plain text, and none is decompressed.
    """

    def __post_init__(self) -> None:
        find_encoding(self.encoding)
        if not TextFields(self.field, self.template).is_default and self.raw:
            raise InputError("--raw reads no records, so leave out --field and --template, or --raw.")
        if len(self.separator.strip().splitlines()) > 1:
            raise InputError("--separator must be one line.")
        if self.holdout not in HOLDOUTS:
            raise InputError(f"--holdout must be {' or '.join(HOLDOUTS)}, not {self.holdout!r}.")


def find_encoding(name: str) -> webencodings.Encoding:
    """Browsers say "latin1" and Python says "latin-1": take the names of both."""
    try:
        if known := webencodings.lookup(name):
            return known
        "".encode(name)  # Refuses codecs that are not for text, such as "zip".
        codec = codecs.lookup(name)
    except LookupError, ValueError:
        raise InputError(
            f"--encoding {name!r} is not a known encoding. Common ones: utf-8, latin-1, cp1252, utf-16."
        ) from None
    if codec.name.startswith(_UNSUITABLE):
        raise InputError(f"--encoding {name} is not supported. Convert the text to UTF-8.")
    return webencodings.lookup(codec.name) or webencodings.Encoding(codec.name, codec)
