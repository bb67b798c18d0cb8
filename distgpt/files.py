"""Where distgpt keeps its files, and how it replaces one so that a crash leaves the old or the new."""

import os
from pathlib import Path

CACHE_VARIABLE = "DISTGPT_CACHE"


def home() -> Path:
    """The folder that holds `data/` and `checkpoints/`: the checkout, or else the current folder."""
    root = Path(__file__).resolve().parent.parent
    return root if (root / "launch.py").is_file() and (root / "pyproject.toml").is_file() else Path.cwd()


def cache_folder(name: str, default: Path) -> Path:
    """Where the cache called `name` lives: under $DISTGPT_CACHE if that is set."""
    moved = os.environ.get(CACHE_VARIABLE)
    return Path(moved).absolute() / name if moved else default


def replace_durably(written: Path, target: Path) -> None:
    """Give a finished file its real name. After a power cut `target` is whole, or as it was before."""
    with written.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(written, target)
    if os.name == "posix":  # Windows cannot open a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def shown(path: Path | str) -> Path:
    """For messages: relative to the current folder, if it lies within it."""
    whole = Path(os.path.abspath(path))
    inside = whole.is_relative_to(Path.cwd()) and not str(whole.relative_to(Path.cwd())).startswith("-")
    return whole.relative_to(Path.cwd()) if inside else whole
