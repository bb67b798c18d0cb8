"""The texts in a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distgpt.data.decompress import require_plausible_ratio
from distgpt.data.fields import RecordError, TextFields, as_text, shortened
from distgpt.errors import require_extra

BATCH_BYTES = 1 << 20
MAX_BATCH_ROWS = 1024


def parquet_texts(path: Path, fields: TextFields, notes: list[str]) -> Iterator[tuple[int, str]]:
    """Each with the number of its row."""
    require_extra("parquet", f"Reading {path}", "pyarrow.parquet")
    import pyarrow
    import pyarrow.parquet

    number = expanded = 0
    try:
        with (
            path.open("rb") as file,
            pyarrow.parquet.ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False) as table,
        ):
            size, metadata = path.stat().st_size, table.metadata
            stored = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
            require_plausible_ratio(path, size, stored)
            columns = _columns(table, fields)
            notes.append(fields.describe(columns))
            rows = max(1, min(MAX_BATCH_ROWS, BATCH_BYTES * metadata.num_rows // max(1, stored)))
            for batch in table.iter_batches(rows, columns=list(set(columns)), use_threads=False):
                expanded += batch.nbytes  # A dictionary's values count only once in `stored`.
                require_plausible_ratio(path, size, expanded)
                for values in zip(*(batch.column(name).to_pylist() for name in columns), strict=True):
                    number += 1
                    yield (
                        number,
                        fields.join([_text(*pair, number) for pair in zip(values, columns, strict=True)]),
                    )
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        place = f"after row {number:,}" if number else ""
        raise RecordError(place, f"it is not Parquet, or is damaged ({shortened(error, 120)})") from None


def _columns(table: Any, fields: TextFields) -> list[str]:
    names = [name for name in table.schema_arrow.names if not name.startswith("__index_level_")]  # of pandas
    if found := fields.find_or_only(names):
        return [names[index] for index in found]
    first: dict[str, Any] = next(
        (batch.to_pylist()[0] for batch in table.iter_batches(1, use_threads=False)), {}
    )
    raise fields.missing("", [(name, first.get(name)) for name in names])


def _text(value: object, name: str, number: int) -> str:
    if isinstance(value, str):
        return value
    try:
        return value.decode() if isinstance(value, bytes) else as_text(value, name, f"row {number:,}")
    except UnicodeDecodeError:
        raise RecordError(f"row {number:,}", f"the field {shortened(name)} is not UTF-8 text") from None
