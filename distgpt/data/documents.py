"""A file as a series of documents."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from distgpt.data.options import TextOptions
from distgpt.data.reading import read_every_line
from distgpt.data.sources import find_sources
from distgpt.errors import Logger


def texts_to_score(paths: Sequence[Path], options: TextOptions, log: Logger) -> Iterator[str]:
    """Each line, story or record, in order, normalised and without its closing newline. Blank ones are ""."""
    for source in find_sources(paths):
        if source.skip:
            log(f"Skipped {source.path} ({source.skip})")
            continue
        for lines in read_every_line(source.path, options):
            yield from (line if line.strip() else "" for line in lines)
