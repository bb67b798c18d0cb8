"""A file of records as normalised texts, whatever its format."""

import re
from collections.abc import Iterator
from functools import partial

from distgpt.data.fields import RecordError, TextFields
from distgpt.data.json_records import JsonValues, json_texts, jsonl_values, too_long
from distgpt.data.normalize import normalize
from distgpt.data.options import TextOptions
from distgpt.data.parquet import parquet_texts
from distgpt.data.reading import END, LONGEST_RECORD, read_decoded, read_sample
from distgpt.data.sources import NotTextError, Source
from distgpt.data.tables import table_texts
from distgpt.errors import InputError

BATCH_CHARACTERS = 1 << 16
_UNITS = {"JSON": "record", "Parquet": "row"}  # what an error's number counts, if not lines
_ONE_LIST = re.compile(r"\s*\[\s*[{\n]")  # JSON that was saved under the suffix of JSONL
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_records(source: Source, format: str, options: TextOptions, notes: list[str]) -> Iterator[list[str]]:
    """Batches of texts, each ending in a newline, or "" for an empty record. Adds to `notes` how it read.

    A fault up to the first text raises NotTextError, for which a file in a folder is skipped.
    """
    unit, details = _UNITS.get(format, "line"), list[str]()
    batch, size, count, empty, has_text = list[tuple[int, str]](), 0, 0, 0, False

    def finished() -> list[str]:
        nonlocal count, empty
        texts = _normalized(batch, unit, options.clean)
        count, empty = count + len(texts), empty + texts.count("")
        return texts

    try:
        for record in _texts(source, format, options, details):
            batch.append(record)
            size += len(record[1]) + 1
            has_text = has_text or bool(record[1])
            if size >= BATCH_CHARACTERS:
                yield finished()
                batch, size = [], 0
        yield finished()
    except RecordError as error:
        where = f"{source.path}, {error.place}" if error.place else source.path
        message = f"{where}: {error.cause}.\n{error.details}".rstrip()
        if has_text:
            cure = "" if source.named else "\nIf the folder is not a data set, add --raw, or move this file."
            raise InputError(message + cure) from None
        raise NotTextError(
            f"{message}\nTo read the file as plain text, add --raw.", f"{format} without text: {error.cause}"
        ) from None
    notes += [f"{count - empty:,} record{'s' * (count - empty != 1)} of {format}", *details]
    notes += [f"{empty:,} empty skipped"] if empty else []


def _texts(source: Source, format: str, options: TextOptions, notes: list[str]) -> Iterator[tuple[int, str]]:
    fields, read = TextFields(options.field, options.template), partial(read_decoded, source.path, options)
    if format == "Parquet":
        return parquet_texts(source.path, fields, notes)
    if format == "JSONL" and not _ONE_LIST.match(read_sample(source.path, options, "replace")):
        return json_texts(jsonl_values(read()), "line", fields, notes, may_be_settings=False)
    if format.startswith("JSON"):
        values = JsonValues(read())
        return json_texts(values, "record", fields, notes, not (source.named or values.is_list))
    # A table in a folder may have no text column, and then its encoding must not matter.
    sample = read_sample(source.path, options, None if source.named else "replace")
    return table_texts(read, sample, format == "TSV", fields, notes)


def _normalized(batch: list[tuple[int, str]], unit: str, clean: bool) -> list[str]:
    """All in one call, which is much faster than a call for each."""
    joined = END.join([text for _, text in batch])
    if len(joined) > LONGEST_RECORD or joined.count(END) >= len(batch) or not _is_unicode(joined):
        for number, text in batch:
            if len(text) > LONGEST_RECORD:
                raise too_long(f"{unit} {number:,}")
            if found := _NOT_TEXT.search(text):
                kind = "a NUL character" if found[0] == "\0" else "half of a surrogate pair"
                raise RecordError(f"{unit} {number:,}", f"the text holds \\u{ord(found[0]):04x}, {kind}")
    texts = normalize(joined, clean).split(END) if batch else []
    return ["" if not text or text.isspace() else text if text[-1] == "\n" else text + "\n" for text in texts]


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
