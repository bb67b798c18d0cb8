"""The state of a run, without loading its model."""

import dataclasses
from pathlib import Path
from typing import Any

from distgpt.errors import Logger
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.owner import read_owner, seems_alive
from distgpt.settings import Settings
from distgpt.system.formatting import display_path


def seconds_left(settings: Settings, step: int, seconds: float) -> float | None:
    """Until the nearer limit, at the run's average speed."""
    by_time = [settings.time - seconds] if settings.time else []
    by_steps = [(settings.steps - step) * seconds / step] if settings.steps and step else []
    return max(0.0, min(by_time + by_steps)) if by_time or by_steps else None


def status_of(run: Path, log: Logger) -> dict[str, Any]:
    owner = read_owner(RunFolder(run)) if run.is_dir() else None
    is_alive = seems_alive(owner or {})  # At once: it may leave in good order while we read.
    checkpoint = find_checkpoint(run, "last", log)
    settings, progress = checkpoint.description.settings, checkpoint.description.progress
    step, seconds = progress.step, progress.seconds
    if progress.finished:
        state = "finished"
    elif owner and is_alive:
        state = "training"
        if isinstance(owner.get("step"), int) and isinstance(owner.get("seconds"), float):
            step, seconds = max((step, seconds), (owner["step"], owner["seconds"]))
    else:
        state = "stopped" if owner is None else "crashed"
    return {
        "run": str(run),
        "state": state,
        "step": step,
        "best_loss": progress.best_loss,
        "best_step": progress.best_step,
        "seconds": seconds,
        "tokens_per_second": step * settings.step_tokens / seconds if seconds else None,
        "seconds_left": 0.0 if progress.finished else seconds_left(settings, step, seconds),
        "settings": dataclasses.asdict(settings),
        "choice": list(checkpoint.description.choice),
        "checkpoint": str(checkpoint.path.absolute()),
        "weights_sha256": checkpoint.weights_sha256,
    }


def differing_settings(statuses: list[dict[str, Any]]) -> dict[str, list[str]]:
    """For each setting that is not the same in all runs, each run's value as text."""
    columns = {name: [status["settings"][name] for status in statuses] for name in statuses[0]["settings"]}
    return {name: list(map(_as_text, values)) for name, values in columns.items() if len(set(values)) > 1}


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(str(display_path(path)) for path in value) or "-"
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
