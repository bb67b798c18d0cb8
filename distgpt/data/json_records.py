"""The texts in JSONL, and in JSON that is a list of records or one record after another."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from distgpt.data.fields import RecordError, TextFields, as_text, find_names, shortened
from distgpt.data.reading import LONGEST_RECORD, LongLineError, split_lines


class _Number(str):
    """A number as the file spells it, so that a template gives the same text as from a table."""


_DECODER = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None, strict=False
)
_BLANK = " \t\n\ufeff"  # Joining files leaves byte order marks between records.
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_LONGEST_TOKEN = 16  # other than a string: an error nearer to the buffer's end may only be a cut token


def too_long(place: str) -> RecordError:
    return RecordError(place, f"the record has over {LONGEST_RECORD:,} characters, which is the limit")


def _broken(place: str, error: Exception) -> RecordError:
    if not isinstance(error, json.JSONDecodeError):
        return RecordError(place, "the JSON is nested too deeply")
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return RecordError(place, f"the JSON is broken or cut short ({cause[0].lower()}{cause[1:]})")


def jsonl_values(chunks: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each with the number of its line."""
    number, decode = 0, _DECODER.raw_decode
    try:
        for line in chain.from_iterable(split_lines(chunks, LONGEST_RECORD)):
            number += 1
            if line := line.strip(_BLANK):
                value, end = decode(line)
                if end < len(line):
                    raise RecordError(f"line {number:,}", "more text follows the record on its line")
                yield number, value
    except LongLineError:
        raise too_long(f"line {number + 1:,}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise _broken(f"line {number:,}", error) from None


class JsonValues:
    """Iterates over a list's items, each with its number, without holding the whole list in memory."""

    def __init__(self, chunks: Iterable[str]) -> None:
        self._chunks, self._buffer, self._at, self._count = iter(chunks), "", 0, 0
        self.is_list = self._peek() == "["

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while opening := self._peek():
            if opening != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if (following := self._peek()) == ",":
                    self._at += 1
                elif following != "]":
                    cause = "a comma is missing" if following else "the list is cut short"
                    raise RecordError(f"after record {self._count:,}", cause)
            self._at += 1

    def _peek(self) -> str:
        """Move to the next character that is not blank, and return it. "" at the end."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long record is parsed only a few times."""
        parts, added = [self._buffer[self._at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > min(len(parts[0]), LONGEST_RECORD - len(parts[0])):
                break
        self._buffer, self._at = "".join(parts), 0
        return added > 0

    def _value(self) -> tuple[int, Any]:
        self._count += 1
        while True:
            try:
                return self._count, self._decode()
            except json.JSONDecodeError as error:
                is_cut = (
                    error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_TOKEN
                )
                if is_cut and len(self._buffer) - self._at > LONGEST_RECORD:
                    raise too_long(f"record {self._count:,}") from None
                if not (is_cut and self._read_more()):
                    raise _broken(f"record {self._count:,}", error) from None
            except RecursionError as error:
                raise _broken(f"record {self._count:,}", error) from None

    def _decode(self) -> Any:
        value, self._at = _DECODER.raw_decode(self._buffer, self._at)
        return value


def json_texts(
    values: Iterable[tuple[int, Any]], unit: str, fields: TextFields, notes: list[str], may_be_settings: bool
) -> Iterator[tuple[int, str]]:
    """The first record decides which fields are read. `unit` is what the numbers count.

    With `may_be_settings`, a lone object such as a package.json is not taken for its only field.
    """
    values = iter(values)
    opening = list(islice(values, 2 if may_be_settings else 1))
    find = fields.find if may_be_settings and len(opening) == 1 else fields.find_or_only
    keys: list[str] = []
    is_only_field = False
    for number, value in chain(opening, values):
        record = value if type(value) is dict else _as_record(value, f"{unit} {number:,}")
        if not record:
            yield number, ""
            continue
        if not keys:
            names = list(record)
            if not (found := find(names)):
                raise fields.missing(f"{unit} {number:,}", list(record.items()))
            keys, is_only_field = [names[index] for index in found], not fields.find(names)
            notes += [fields.describe(keys)] if record is value else []
        if is_only_field and len(record) > 1:
            raise RecordError(
                f"{unit} {number:,}",
                f"earlier records have only the field {shortened(keys[0])}, and this one has more",
                "Choose one with --field NAME.",
            )
        text = None if fields.has_template else record.get(keys[0])  # The usual case, kept fast.
        if type(text) is not str:
            text = fields.join(_values(record, keys, f"{unit} {number:,}"))
        yield number, text


def _as_record(value: Any, place: str) -> dict[str, Any]:
    if value is None:
        return {}
    if type(value) is str:
        return {"text": value}
    if isinstance(value, list):  # Its fields are numbered, like the columns of a table without a header.
        return {str(number): item for number, item in enumerate(value, 1)}
    raise RecordError(place, f"{shortened(value)} is neither a record nor a string")


def _values(record: dict[str, Any], keys: list[str], place: str) -> list[str]:
    if not all(map(record.__contains__, keys)):
        names = list(record)
        if not (found := find_names(keys, names)):
            lacking = next(key for key in keys if not find_names([key], names))
            has = shortened(", ".join(names), 200)
            raise RecordError(place, f"the record lacks the field {shortened(lacking)}", f"It has: {has}")
        keys = [names[index] for index in found]
    return [value if isinstance(value := record[key], str) else as_text(value, key, place) for key in keys]
