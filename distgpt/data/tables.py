"""The texts in CSV and TSV."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any

from distgpt.data.fields import RecordError, TextFields, shortened
from distgpt.data.json_records import too_long
from distgpt.data.reading import LONGEST_RECORD, LongLineError, split_lines
from distgpt.data.table_layout import DELIMITERS, ONE_COLUMN, Layout, find_layout

_NO_HEADER = "If the table has no header, give a column's number, as in --field 1."
_AFTER_QUOTE = "expected after"  # in the csv module's message


def table_texts(
    read: Callable[[], Iterable[str]], sample: str, is_tsv: bool, fields: TextFields, notes: list[str]
) -> Iterator[tuple[int, str]]:
    """Each with the line on which its row starts. `read` gives the text from its start."""
    if not (layout := find_layout(sample, fields, is_tsv)):
        return
    header, numbers = layout.header.cells, fields.column_numbers
    is_spaced = not numbers and len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    names = [cell.strip(' "') for cell in header]
    columns = numbers or fields.find_or_only(names)
    if numbers and max(numbers) >= len(header):
        raise fields.missing("", [(str(number), cell) for number, cell in enumerate(header, 1)])
    if not columns:
        examples = list(zip_longest(names, layout.example[: len(names)], fillvalue=""))
        raise fields.missing("", examples, _NO_HEADER)

    skipped = layout.header.line - (sum(cell.count("\n") for cell in header) + 1 if numbers else 0)
    dialect: dict[str, Any] = {"delimiter": layout.delimiter, "skipinitialspace": is_spaced, "strict": True}
    notes += _about(layout, fields, [names[column] for column in columns])
    has_tabs = layout.delimiter == "\t" or (is_tsv and layout.delimiter == ONE_COLUMN)
    if has_tabs and _has_bare_quotes(_lines(read(), skipped), dialect):
        dialect["quoting"] = csv.QUOTE_NONE
        notes.append("quotes are read as text")

    fewest = max(index for index, name in enumerate(names) if name or index in columns) + 1
    repeated_header = header if len(header) > 1 and not numbers else None  # Joining files leaves these.
    reader, line = csv.reader(_lines(read(), skipped), **dialect), skipped + 1
    try:
        for cells in reader:
            if not fewest <= len(cells) <= len(header):
                unexpected = cells if len(cells) < fewest else cells[len(header) :]
                if any(map(str.strip, unexpected)):
                    raise _ragged(line, len(cells), len(header))
            text = fields.join([cells[column] for column in columns]) if len(cells) >= fewest else ""
            is_blank_row = not text.strip() and len(header) > 1 and not any(map(str.strip, cells))
            if not is_blank_row and cells != repeated_header:
                yield line, text
            line = skipped + reader.line_num + 1
    except LongLineError:
        raise too_long(f"line {line:,}") from None
    except csv.Error as error:
        raise _broken(f"line {line:,}", str(error)) from None


def _lines(chunks: Iterable[str], skipped: int) -> Iterator[str]:
    lines = chain.from_iterable(split_lines(chunks, LONGEST_RECORD))
    return (line.removeprefix("\ufeff") + "\n" for line in islice(lines, skipped, None))


def _has_bare_quotes(lines: Iterator[str], dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote the cells of a TSV file. Many programs do not, and a text may open with a quote."""
    try:
        for _ in csv.reader(lines, **dialect):
            pass
    except (csv.Error, LongLineError) as error:
        return _AFTER_QUOTE in str(error)
    return False


def _about(layout: Layout, fields: TextFields, found: list[str]) -> Iterator[str]:
    if layout.delimiter != ONE_COLUMN:
        yield f"split at {DELIMITERS[layout.delimiter]}"
    if fields.column_numbers:
        yield f"no header, {fields.describe(fields.names)}"
    else:
        yield f"header in line {layout.header.line:,}: {shortened(', '.join(layout.header.cells), 100)}"
        yield fields.describe(found)


def _ragged(line: int, cells: int, width: int) -> RecordError:
    return RecordError(
        f"line {line:,}",
        f"the row has {cells:,} cell{'s' * (cells > 1)}, and the table has {width:,} columns",
        "It is cut short, or a cell with a delimiter or a line break in it lacks its quotes.",
    )


def _broken(place: str, message: str) -> RecordError:
    if "field limit" in message:
        return too_long(place)
    if _AFTER_QUOTE in message:
        return RecordError(place, "text follows a cell's closing quote", 'Inside quotes, write " as "".')
    return RecordError(place, "a quoted cell is never closed" if "end of data" in message else message)
