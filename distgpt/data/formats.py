"""Which format a file has: its suffix decides, and for a pipe its first bytes."""

import re
from contextlib import suppress
from pathlib import Path

from distgpt.data.decompress import read_bytes, without_compression_suffix
from distgpt.data.fields import RecordError, TextFields
from distgpt.data.json_records import JsonValues
from distgpt.data.options import TextOptions
from distgpt.data.pipe import PIPED
from distgpt.data.reading import read_sample
from distgpt.data.sources import NotTextError
from distgpt.data.table_layout import find_layout

BY_SUFFIX = {
    ".jsonl": "JSONL",
    ".ndjson": "JSONL",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
}
_JSON_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def record_format(path: Path, options: TextOptions) -> str | None:
    """None for plain text."""
    if options.raw or options.old_split:
        return None
    if path.name == PIPED:
        with suppress(NotTextError):  # Reading it as plain text reports that.
            return _by_content(path, options)
    return BY_SUFFIX.get(without_compression_suffix(path).suffix.lower())


def _by_content(path: Path, options: TextOptions) -> str | None:
    if next(read_bytes(path, 4), b"") == b"PAR1":
        return "Parquet"
    sample, fields = read_sample(path, options, "replace"), TextFields(options.field, options.template)
    if _JSON_RECORDS.match(sample) or _is_list_of_strings(sample):
        return "JSON"
    if not fields.is_default:
        return "CSV"
    layout = find_layout(sample, fields, is_tsv=False)
    # Prose has commas too, but with spaces after them.
    if not layout or not any(cell.casefold() == "text" for cell in layout.header.cells):
        return None
    return "CSV" if layout.header.line == 1 or 1 < len(layout.header.cells) == len(layout.example) else None


def _is_list_of_strings(sample: str) -> bool:
    values = JsonValues([sample])
    with suppress(RecordError):
        return values.is_list and type(next(iter(values), (0, None))[1]) is str
    return False
