"""The `status` command."""

import argparse
from typing import Any

from distgpt.cli.output import log, show, show_json
from distgpt.errors import InputError
from distgpt.options import command
from distgpt.runs.status import differing_settings, status_of
from distgpt.system.formatting import display_path, format_duration


def status(arguments: argparse.Namespace) -> int:
    runs = arguments.runs
    if len(runs) == 1:
        found = status_of(runs[0], log)
        show_json(found) if arguments.json else show_one(found, runs[0].is_dir())
        return 0
    statuses = []
    for run in runs:  # `status checkpoints/*` meets a README, and one ruined run should not hide the others.
        try:
            statuses.append(status_of(run, log))
        except (InputError, OSError) as error:
            log(str(error))
    if not statuses:
        raise InputError("None of these is a run.")
    show_json(statuses) if arguments.json else show_table(statuses)
    return 0


def facts(status: dict[str, Any]) -> dict[str, str]:
    steps, loss = status["settings"]["steps"], status["best_loss"]
    speed, left = status["tokens_per_second"], status["seconds_left"]
    return {
        "run": status["run"],
        "state": status["state"],
        "step": f"{status['step']}/{steps}" if steps else str(status["step"]),
        "best loss": "-" if loss is None else f"{loss:.4f} at {status['best_step']}",
        "tokens/s": f"{speed:,.0f}" if speed else "-",
        "time left": format_duration(left) if left else "-",
    }


def show_one(status: dict[str, Any], is_folder: bool) -> None:
    for name, value in (facts(status) | {"checkpoint": display_path(status["checkpoint"])}).items():
        show(f"{name:11}{value}")
    if status["state"] in ("stopped", "crashed") and is_folder:
        show(f"To resume: {command('--resume', display_path(status['run']))}")


def show_table(statuses: list[dict[str, Any]]) -> None:
    """A row for each run, with a column for each setting in which they differ."""
    differing = differing_settings(statuses)
    rows = [
        facts(status) | {name.replace("_", "-"): values[number] for name, values in differing.items()}
        for number, status in enumerate(statuses)
    ]
    rows.insert(0, {name: name for name in rows[0]})
    widths = {name: max(len(row[name]) for row in rows) for name in rows[0]}
    for row in rows:
        show("  ".join(row[name].ljust(width) for name, width in widths.items()).rstrip())
