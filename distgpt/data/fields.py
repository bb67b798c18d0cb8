"""Which fields of a record hold its text, and how a template joins them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from distgpt.errors import InputError

_TEMPLATE_PART = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]+\})")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}
MAX_LISTED = 20


class RecordError(Exception):
    """A record cannot be read. `records.py` adds the file's name to the message."""

    def __init__(self, place: str, cause: str, details: str = "") -> None:
        super().__init__(place, cause, details)
        self.place, self.cause, self.details = place, cause, details


class TextFields:
    """What --field and --template ask for."""

    def __init__(self, field: str | None, template: str | None) -> None:
        self.is_default = field is None and template is None
        self.has_template = template is not None
        self.names = ["text" if field is None else field] if template is None else []
        self._literals = [""]  # the template's text before, between and after the fields
        for index, part in enumerate(_TEMPLATE_PART.split(template or "")):
            if index % 2 and part not in _ESCAPES:
                self.names.append(part[1:-1])
                self._literals.append("")
            else:
                self._literals[-1] += _ESCAPES.get(part, part)
        if field is not None and template is not None:
            raise InputError("Give --field or --template, not both.")
        if not self.names:
            raise InputError('--template must name a field in braces, as in "Q: {question}\\nA: {answer}".')
        if not all(map(str.strip, self.names)):
            raise InputError("The name of a field, in --field or --template, must not be blank.")

    @property
    def column_numbers(self) -> list[int] | None:
        """From 0, if all the names are numbers from 1 to 99. A table is then read as having no header."""
        if all(re.fullmatch(r"[1-9][0-9]?", name) for name in self.names):
            return [int(name) - 1 for name in self.names]
        return None

    def find(self, available: Sequence[str]) -> list[int] | None:
        """Where each wanted name is, if each is there once."""
        return find_names(self.names, available)

    def find_or_only(self, available: Sequence[str]) -> list[int] | None:
        named = [index for index, name in enumerate(available) if name.strip()]
        return self.find(available) or (named if self.is_default and len(named) == 1 else None)

    def join(self, values: Sequence[str]) -> str:
        """A record's text. It is empty if all its values are."""
        if not self.has_template:
            return values[0]
        if not any(map(str.strip, values)):
            return ""
        return "".join(map(str.__add__, self._literals[:-1], values, strict=True)) + self._literals[-1]

    def describe(self, found: Iterable[str]) -> str:
        names = list(dict.fromkeys(map(shortened, found)))
        return f"field{'s' * (len(names) > 1)} {', '.join(names)}"

    def missing(self, place: str, examples: Sequence[tuple[str, object]], hint: str = "") -> RecordError:
        """The error for a record that lacks a wanted field. It lists those that it has."""
        available = [name for name, _ in examples]
        name = next((name for name in self.names if not find_names([name], available)), self.names[0])
        count = sum(_folded(other) == _folded(name) for other in available)
        cause = f"{'more than one' if count > 1 else 'no'} field is named {shortened(name)}"
        lines = [f"  {shortened(name)}: {shortened(value)}" for name, value in examples[:MAX_LISTED]]
        if len(examples) > MAX_LISTED:
            lines.append(f"  ... and {len(examples) - MAX_LISTED:,} more")
        template = "\\n".join(f"{{{shortened(name)}}}" for name in available[:2])
        cure = f'Choose one with --field NAME, or join several with --template "{template}".'
        return RecordError(place, cause, "\n".join(["The fields are:", *lines, cure, hint]).rstrip())


def find_names(names: Sequence[str], available: Sequence[str]) -> list[int] | None:
    """An exact match comes first. Otherwise case and surrounding spaces do not count."""
    found = []
    for name in names:
        places = [index for index, other in enumerate(available) if other == name] or [
            index for index, other in enumerate(available) if _folded(other) == _folded(name)
        ]
        if len(places) != 1:
            return None
        found += places
    return found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def shortened(value: object, most: int = 50) -> str:
    """For a message: on one line, and without control characters."""
    text = "null" if value is None else str(value).strip()
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:most])
    return shown + "..." * (len(text) > most)


def as_text(value: object, name: str, place: str) -> str:
    """A value of JSON or Parquet, spelt as a table would have it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict):
        kind = "a list" if isinstance(value, list) else "an object"
        raise RecordError(place, f"the field {shortened(name)} holds {kind}, not text")
    return str(value)
