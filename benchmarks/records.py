"""Preparing records beside the same text as one plain file: CPU time and peak memory, with an empty cache.

python benchmarks/records.py --megabytes 500 --sentences 20 --formats jsonl
"""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from harness import HERE, SCRATCH, machine, table

from distgpt.data.portuguese import write_corpus

FORMATS = ("jsonl", "json", "csv", "parquet")

# Linux's VmHWM is this process's own peak. `ru_maxrss` would start from the parent's.
PREPARE = """
import re, sys, time
from pathlib import Path
from distgpt.data.corpus import TextOptions, prepare
prepare([Path(sys.argv[1])], TextOptions(), Path(sys.argv[2]))
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def write_jsonl(path: Path, size: int, sentences: int) -> None:
    """Each record is a random draw of Portuguese sentences. One in a hundred repeats the one before it."""
    write_corpus(SCRATCH / "sentences.txt")
    pool, generator = (SCRATCH / "sentences.txt").read_text().splitlines(), random.Random(0)
    written, number, text = 0, 0, ""
    with path.open("w") as file:
        while written < size:
            if number % 100 != 99:
                text = " ".join(generator.choices(pool, k=sentences))
            written += file.write(json.dumps({"id": number, "text": text}) + "\n")
            number += 1


def records_in(jsonl: Path) -> Iterator[dict[str, str]]:
    with jsonl.open() as file:
        yield from map(json.loads, file)


def convert(jsonl: Path, path: Path) -> None:
    records = records_in(jsonl)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(path, pyarrow.schema({"id": "int64", "text": "string"})) as writer:
            for batch in batched(records, 100_000, strict=False):
                writer.write_table(pyarrow.Table.from_pylist(batch))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(record["text"] + "\n" for record in records)
        elif path.suffix == ".json":
            file.writelines(",["[not number] + json.dumps(record) for number, record in enumerate(records))
            file.write("]")
        else:
            csv.writer(file).writerow(["id", "text"])
            csv.writer(file).writerows(record.values() for record in records)


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds, and megabytes of memory."""
    words = [sys.executable, "-c", PREPARE, str(path), str(SCRATCH / "cache")]
    seconds, kibibytes = subprocess.check_output(words, cwd=HERE.parent, text=True).split()
    shutil.rmtree(SCRATCH / "cache")
    return float(seconds), int(kibibytes) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500, help="of JSONL")
    parser.add_argument("--sentences", type=int, default=20, help="in a record, of about 50 characters each")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["jsonl"])
    arguments = parser.parse_args()

    jsonl = SCRATCH / "source.jsonl"
    write_jsonl(jsonl, arguments.megabytes * 10**6, arguments.sentences)
    print(machine())
    row, plain = (
        table("Format", "File, MB", "CPU seconds", "Speed against plain text", "Peak memory, MB"),
        0.0,
    )
    for format in ("txt", *arguments.formats):
        path = jsonl.with_suffix(f".{format}")
        if path != jsonl:
            convert(jsonl, path)
        seconds, memory = measure(path)
        plain = plain or seconds
        row(
            format,
            f"{path.stat().st_size / 1e6:.0f}",
            f"{seconds:.1f}",
            f"{plain / seconds:.2f}",
            f"{memory:.0f}",
        )
        if path != jsonl:
            path.unlink()


if __name__ == "__main__":
    main()
