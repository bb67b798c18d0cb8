"""Values as text for people: sizes, durations, paths, and text that is safe to show in a terminal."""

import os
import re
from pathlib import Path

# Controls but for tab and newline, the marks that reorder a line, and the surrogates of undecodable names.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each character that a terminal would interpret escaped, as in \\x1b."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def display_path(path: Path | str) -> Path:
    """For messages: relative to the current folder, if it lies within it."""
    try:
        whole, here = Path(os.path.abspath(path)), Path.cwd()
    except FileNotFoundError:  # The current folder has been deleted.
        return Path(path)
    inside = whole.is_relative_to(here) and not str(whole.relative_to(here)).startswith("-")
    return whole.relative_to(here) if inside else whole


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def format_duration(seconds: float) -> str:
    """For people: the two largest units."""
    seconds = round(seconds)
    if seconds < 60:
        return f"{seconds}s"
    return (
        f"{seconds // 60}m{seconds % 60:02}s"
        if seconds < 3600
        else f"{seconds // 3600}h{seconds // 60 % 60:02}m"
    )
