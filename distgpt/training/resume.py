"""Which run to resume, and what may change when it does."""

import contextlib
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from distgpt.errors import InputError
from distgpt.files import home
from distgpt.options import as_words, command, flag, options_of
from distgpt.runs.checkpoint import Description, read_description
from distgpt.runs.folder import RunFolder
from distgpt.settings import Settings
from distgpt.training.texts import built_in_path

LIMITS = ("steps", "time")
PLACES = ("data", "val_data", "encoding")  # These may change as long as the text stays the same.


def default_folder(typed: dict[str, Any]) -> Path:
    first = Path(typed["data"][0]) if "data" in typed else built_in_path()
    return home() / "checkpoints" / ((first.name if first.is_dir() else first.stem).lstrip(".") or "run")


def newest_run(typed: dict[str, Any]) -> Path | None:
    """For a bare --resume: the newest run of this data that the options allow, or else the newest at all."""
    wanted, default = typed.get("data", (str(built_in_path()),)), default_folder(typed)
    runs = []
    for folder in map(RunFolder, default.parent.glob("*/")):
        if stored := _any_description(folder):
            is_built_in = "data" not in stored.typed
            if stored.settings.data == wanted or (is_built_in and "data" not in typed):
                runs.append((not conflicts(stored.settings, typed), folder.path.stat().st_mtime, folder.path))
        elif folder.holds_a_run() and re.fullmatch(re.escape(default.name) + r"(-\d+)?", folder.path.name):
            runs.append(
                (True, folder.path.stat().st_mtime, folder.path)
            )  # Resuming it will say what is wrong.
    return max(runs)[-1] if runs else None


def _any_description(folder: RunFolder) -> Description | None:
    for path in folder.checkpoints():
        with contextlib.suppress(OSError, InputError):
            return read_description(path)
    return None


def conflicts(stored: Settings, typed: dict[str, Any]) -> list[str]:
    """The typed options that a resume cannot follow."""
    groups = {name: option.group for name, option in options_of(Settings).items()}

    def is_allowed(name: str, value: Any) -> bool:
        before = getattr(stored, name)
        if name in LIMITS:
            return before is None or value >= before
        return value == before or name in PLACES or groups[name] in ("machine", "pace")

    return [name for name, value in typed.items() if not is_allowed(name, value)]


def continued(stored: Description, typed: dict[str, Any], run: Path) -> Description:
    """The stored description, with the options that were typed this time."""
    if names := conflicts(stored.settings, typed):
        allowed = {name: value for name, value in typed.items() if name not in names}
        lines = [
            f"{run} was started {_with(name, getattr(stored.settings, name))}, "
            f"and cannot go on {_with(name, typed[name])}."
            for name in names
        ]
        cures = [
            f"To resume it: {command('--resume', run, **allowed)}",
            "To start a new run, leave out --resume.",
        ]
        raise InputError("\n".join(lines + cures))

    before, progress = stored.settings, stored.progress
    values = vars(before) | typed
    if any(values[name] != getattr(before, name) for name in LIMITS):
        spent = {"steps": progress.step, "time": progress.seconds}
        for name in LIMITS:
            was_reached = progress.finished and spent[name] >= 0.99 * (getattr(before, name) or math.inf)
            is_lifted = was_reached or (name == "steps" and "steps" not in stored.typed)
            if name not in typed and is_lifted:
                values[name] = None
            elif values[name] is not None and values[name] <= spent[name] and name in typed:
                raise InputError(
                    f"{run} has already trained for {flag(name)} {spent[name]:.0f}. Give a larger one."
                )
        progress = replace(progress, finished=False, warm_from=progress.step, fade_from=None, stale=0)
    names = sorted({*stored.typed, *typed})
    return replace(stored, settings=Settings(**values), typed=tuple(names), progress=progress)


def _with(name: str, value: Any) -> str:
    words = as_words({name: value})
    return f"with {' '.join(words)}" if words else f"without {flag(name)}"


def extension(description: Description, run: Path) -> str:
    """A command that trains a finished run for as long again."""
    settings = description.settings
    longer = {
        "steps": settings.steps and 2 * settings.steps,
        "time": settings.time and f"{2 * settings.time:.10g}s",
    }
    return command("--resume", run, **longer)
