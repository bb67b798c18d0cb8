"""Finding a table's delimiter and header from its first rows."""

import csv
import io
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from distgpt.data.fields import TextFields
from distgpt.data.reading import LONGEST_RECORD

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
ONE_COLUMN = "\0"  # No text has this delimiter, so commas in a single column need no quotes.
SAMPLE_ROWS = 50
MAX_TITLES_OF_ONE_COLUMN = 4  # Further down, a cell that says "text" is more likely a word in a list.


class Row(NamedTuple):
    line: int  # on which it ends
    cells: list[str]
    follows_blank: bool

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Layout(NamedTuple):
    delimiter: str
    header: Row
    """Or the first row, in a table without a header."""
    example: list[str]


def find_layout(sample: str, fields: TextFields, is_tsv: bool) -> Layout | None:
    """The header is the first row that names the wanted fields, or else the first as wide as the table."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    delimiters = sorted(DELIMITERS, key=lambda delimiter: is_tsv and delimiter != "\t")
    tables = {delimiter: rows for delimiter in delimiters if (rows := _rows(sample, delimiter))}
    if not tables:
        return None
    if not fields.column_numbers:
        named = [
            _layout(delimiter, rows, index)
            for delimiter, rows in tables.items()
            if (index := _row_with_names(rows, fields)) is not None
        ]
        if named:
            return min(named, key=lambda layout: (layout.header.line, -len(layout.header.cells)))
    return _by_width(tables)


def _rows(sample: str, delimiter: str) -> list[Row]:
    """The first that are not blank."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter)
    rows, follows_blank = [], False
    with suppress(csv.Error):  # Reading the whole table reports it.
        for cells in islice(reader, 20 * SAMPLE_ROWS):
            if not (is_blank := not any(map(str.strip, cells))):
                rows.append(Row(reader.line_num, cells, follows_blank))
            follows_blank = is_blank
            if len(rows) == SAMPLE_ROWS:
                break
    is_hint = rows and rows[0].cells[0].startswith("sep=") and rows[0].filled == 1  # Excel's "sep=;"
    return rows[1:] if is_hint else rows


def _layout(delimiter: str, rows: list[Row], index: int) -> Layout:
    example = rows[index + 1].cells if index + 1 < len(rows) else []
    return Layout(delimiter if len(rows[index].cells) > 1 else ONE_COLUMN, rows[index], example)


def _row_with_names(rows: list[Row], fields: TextFields) -> int | None:
    for index, row in enumerate(rows):
        if fields.find([cell.strip(' "') for cell in row.cells]):
            if len(row.cells) == 1:
                return index if index <= MAX_TITLES_OF_ONE_COLUMN else None
            return index if all(_may_be_title(above, row) for above in rows[:index]) else None
    return None


def _may_be_title(above: Row, header: Row) -> bool:
    """Otherwise `above` is the header, and `header` only a record with a cell that says "text"."""
    named = above.filled + (not above.cells[0])  # pandas leaves its index column unnamed.
    return (
        len(above.cells) != len(header.cells)
        or named < header.filled
        or above.filled == 1
        or (above.filled == 2 and header.follows_blank)
    )


def _by_width(tables: dict[str, list[Row]]) -> Layout:
    """With the delimiter that gives most rows one width."""
    candidates = []
    for delimiter, rows in tables.items():
        [(width, count)] = Counter(len(row.cells) for row in rows).most_common(1)
        if width > 1 and 2 * count > len(rows):
            full = [index for index, row in enumerate(rows) if len(row.cells) == width]
            is_one_column = all(rows[index].filled == 1 for index in full)
            first = next(i for i in full if is_one_column or rows[i].filled > 1 or not rows[i].cells[0])
            candidates.append((count / len(rows), _layout(delimiter, rows, first)))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1]
    delimiter = max(tables, key=lambda delimiter: len(tables[delimiter][0].cells))
    return _layout(delimiter, tables[delimiter], _header_of_one_column(tables[delimiter]))


def _header_of_one_column(rows: list[Row]) -> int:
    """The first row, unless that is several words and a single word follows a blank row or # comments."""
    if len(" ".join(rows[0].cells).split()) > 1:
        for index, row in enumerate(rows[1 : MAX_TITLES_OF_ONE_COLUMN + 1], 1):
            follows_title = row.follows_blank or all(
                above.cells[0].startswith("# ") for above in rows[:index]
            )
            if follows_title and len(row.cells) == len(row.cells[0].split()) == 1:
                return index
    return 0
