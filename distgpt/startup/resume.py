"""Which run to resume, and what may change when it does."""

import math
import re
from copy import replace
from pathlib import Path
from typing import Any

from distgpt.data.decompress import without_compression_suffix
from distgpt.errors import InputError
from distgpt.optim.schedule import Progress, has_cooled_down
from distgpt.options import STDIN, command, flag, options_of, with_option
from distgpt.runs.checkpoint import Description
from distgpt.runs.folder import RunFolder
from distgpt.runs.text import built_in_path
from distgpt.settings import Settings, without_auto_tokens
from distgpt.system.files import home

LIMITS = ("steps", "time")
PLACES = ("data", "val_data", "encoding")  # These may change as long as the text stays the same.


def default_folder(typed: dict[str, Any]) -> Path:
    first = Path(typed["data"][0]) if "data" in typed else built_in_path()
    name = first.name if first.is_dir() else without_compression_suffix(first).stem
    return Path.cwd() / "checkpoints" / ("stdin" if name == STDIN else name.lstrip(".") or "run")


def newest_run(typed: dict[str, Any]) -> Path | None:
    """For a bare --resume. Earlier releases put a checkout's runs there, whatever the current folder."""
    default = default_folder(typed)
    return _newest_beside(default, typed) or _newest_beside(home() / "checkpoints" / default.name, typed)


def _newest_beside(default: Path, typed: dict[str, Any]) -> Path | None:
    """The newest run of this data that the options allow, or else the newest at all."""
    wanted = typed.get("data", (str(built_in_path()),))
    runs = []
    for folder in map(RunFolder, default.parent.glob("*/")):
        if seen := folder.peek():
            stored, saved = seen
            if stored.settings.data == wanted or ("data" not in stored.typed and "data" not in typed):
                runs.append((not conflicts(stored.settings, typed), saved, folder.path))
        elif folder.holds_a_run() and re.fullmatch(re.escape(default.name) + r"(-\d+)?", folder.path.name):
            # Its checkpoints are unreadable. Resuming reports that, and a fresh start would hide it.
            runs.append((True, folder.path.stat().st_mtime, folder.path))
    return max(runs)[-1] if runs else None


def conflicts(stored: Settings, typed: dict[str, Any]) -> list[str]:
    """The typed options that a resume cannot follow."""
    typed = without_auto_tokens(typed)
    groups = {name: option.group for name, option in options_of(Settings).items()}

    def is_allowed(name: str, value: Any) -> bool:
        before = getattr(stored, name)
        if name in LIMITS:
            return before is None or value >= before
        return value == before or name in PLACES or groups[name] in ("machine", "pace")

    return [name for name, value in typed.items() if not is_allowed(name, value)]


def continued(stored: Description, typed: dict[str, Any], run: Path) -> Description:
    """The stored description, with the options that were typed this time."""
    typed = without_auto_tokens(typed)
    if names := conflicts(stored.settings, typed):
        allowed = {name: value for name, value in typed.items() if name not in names}
        lines = [
            f"{run} was started {with_option(name, getattr(stored.settings, name))}, "
            f"and cannot go on {with_option(name, typed[name])}."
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
        # If a timed run has a step limit that the user did not type, it is there against overfitting.
        is_default = "steps" not in stored.typed and before.time is None
        lifted = {_limit_reached(before, progress), "steps" if is_default else None}
        for name, spent in zip(LIMITS, (progress.step, progress.seconds), strict=True):
            if name not in typed and name in lifted:
                values[name] = None
            elif name in typed and typed[name] <= spent:
                raise InputError(
                    f"{run} has already trained for {flag(name)} {spent:.0f}. Give a larger one."
                )
        progress = replace(progress, warm_from=progress.step, warm_from_seconds=progress.seconds)
        progress = replace(progress, finished=False, fade_from=None, stale=0)
    elif values["patience"] != before.patience and not progress.finished:
        progress = replace(progress, fade_from=None)  # The new patience decides afresh.
    names = sorted({*stored.typed, *typed})
    return replace(stored, settings=Settings(**values), typed=tuple(names), progress=progress)


def _limit_reached(settings: Settings, progress: Progress) -> str | None:
    """Which of the limits has ended the run, if one has."""
    if settings.steps and progress.step >= settings.steps:
        return "steps"
    return "time" if progress.finished and not has_cooled_down(progress, progress.step) else None


def extension(description: Description, run: Path) -> str:
    """A command that trains a finished run for as long again."""
    settings = description.settings
    longer = {
        "steps": settings.steps and 2 * settings.steps,
        "time": settings.time and f"{math.ceil(2 * max(settings.time, description.progress.seconds))}s",
    }
    return command("--resume", run, **longer)
