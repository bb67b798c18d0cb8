"""Fitting a training run's output into 80 columns, without breaking what users paste."""

import os
import re
import unicodedata
from collections.abc import Iterator

from distgpt.options import Program

COLUMNS = 80
LABEL = re.compile(r"[A-Z][a-z]+: +")  # as in "Model:   "
MAX_WORDS_IN_PATH = 12
SHELL_CONTINUATION = "" if os.name == "nt" else " \\"  # cmd and PowerShell have none in common.


def columns() -> int:
    """80, unless the variable COLUMNS gives another width."""
    wanted = os.environ.get("COLUMNS", "")
    return max(20, int(wanted)) if re.fullmatch(r"[0-9]{1,9}", wanted) else COLUMNS


def width_of(text: str) -> int:
    """In a terminal's columns: two for a Chinese character, and none for a combining accent."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def wrap_note(text: str) -> str:
    """Breaks between sentences if it can, and else between words. A command or a path stays whole."""
    return "\n".join(line if width_of(line) <= columns() else _wrapped(line) for line in text.split("\n"))


def _wrapped(line: str) -> str:
    label = found[0] if (found := LABEL.match(line)) else line[: len(line) - len(line.lstrip(" "))]
    body, indent = line[len(label) :], " " * (len(label) or 2)
    if body.startswith("--") and label.startswith("Chosen:"):  # Options, which must paste as one command.
        options = re.split(r" (?=--)", body)
        return f"{SHELL_CONTINUATION}\n".join(
            _fill(options, label, indent, columns() - len(SHELL_CONTINUATION))
        )
    units = []
    for sentence in _sentences(list(_unbreakable_units(body))):
        whole = " ".join(sentence)
        units += [whole] if width_of(indent + whole) <= columns() else sentence
    return "\n".join(_fill(units, label, indent, columns()))


def _fill(units: list[str], label: str, indent: str, room: int) -> list[str]:
    lines = [label + units[0]]
    for unit in units[1:]:
        is_too_long_anyway = width_of(indent + unit) > room
        if width_of(f"{lines[-1]} {unit}") <= room or is_too_long_anyway:
            lines[-1] += f" {unit}"
        else:
            lines.append(indent + unit)
    return lines


def _sentences(units: list[str]) -> Iterator[list[str]]:
    start = 0
    for stop, unit in enumerate(units, 1):
        if unit.endswith(".") or stop == len(units):
            yield units[start:stop]
            start = stop


def _unbreakable_units(text: str) -> Iterator[str]:
    """Words, paths that have spaces in them, and a command, which follows a colon and ends the line."""
    programs = "|".join(map(re.escape, (Program.words[0], "pip install")))
    prose, *command = re.split(rf"(?<=:) (?=(?:{programs}) )", text, maxsplit=1)
    words = prose.split(" ")
    while words:
        counts = range(min(MAX_WORDS_IN_PATH, len(words)), 1, -1)
        count = next(
            (n for n in counts if os.path.lexists(" ".join(words[:n]).strip("()").rstrip(".,:;"))), 1
        )
        yield " ".join(words[:count])
        del words[:count]
    yield from command


def wrap_sample(text: str) -> str:
    """Breaks at spaces, or anywhere in a longer run without one. The rest of a line is indented."""
    return "\n".join(part for line in text.split("\n") for part in _sample_lines(line.expandtabs()))


def _sample_lines(line: str) -> Iterator[str]:
    room = columns()
    while True:
        end = min(len(line), room)
        while width_of(line[:end]) > room:
            end -= 1
        if end == len(line):
            yield line
            return
        if (space := line.rfind(" ", room // 4, end + 1)) > 0:
            end = space
        yield line[:end]
        line = "  " + line[end:].removeprefix(" ")
