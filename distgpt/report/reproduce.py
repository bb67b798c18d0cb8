"""The commands that train a run again."""

import dataclasses
from pathlib import Path
from typing import Any

from distgpt.options import command, options_of
from distgpt.runs.checkpoint import FORMAT, Description
from distgpt.runs.journal import CHANGEABLE, Record
from distgpt.settings import Settings

IDLE = ("workers", "log_every", "save_every", "samples")  # The weights do not depend on these.


def reproduction(description: Description, launches: list[Record], run: Path) -> tuple[list[str], list[str]]:
    """The commands, and what they cannot repeat. They spell out the defaults that follow the machine."""
    values = dataclasses.asdict(description.settings)
    stages = [{name: launch.get(name) for name in CHANGEABLE} for launch in launches]
    is_known = bool(launches) and launches[0]["step"] == 0
    first = sum(launch["step"] == 0 for launch in launches) - 1  # Earlier ones saved no step.
    parent = launches[0].get("init_from") if is_known else None
    again = f"{run.resolve().name}-again"

    before = stages[first] if is_known else {name: values[name] for name in CHANGEABLE}
    commands = [command(run=again, init_from=parent, **_explicit(values | before, description.typed))]
    caveats = []
    for launch, stage in zip(launches[first + 1 :], stages[first + 1 :], strict=True) if is_known else ():
        if changes := {name: value for name, value in stage.items() if value != before[name]}:
            commands.append(command("--resume", again, **changes))
            if launch["step"] != before["steps"]:
                caveats.append(f"Command {len(commands)} took over at step {launch['step']:,}.")
        before = stage
    if not is_known and description.progress.warm_from:
        caveats.append(
            f"The run was extended at step {description.progress.warm_from:,}, with a new warm-up."
        )
    if description.first_format < FORMAT:
        caveats.append("The run began under an earlier release, whose split and windows may differ.")
    if values["time"]:
        caveats.append("With --time the schedule follows the clock, so the weights will differ.")
    if "sampler" in description.typed:
        caveats.append("The run drew its windows with a sampler from Python, which is never stored.")
    return commands, caveats


def _explicit(values: dict[str, Any], typed: tuple[str, ...]) -> dict[str, Any]:
    """Without the settings that nothing but typing them could have changed."""
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    defaults["tokens"] = "chars"  # which is what `auto` gives a command that spells out the shape
    is_built_in = "data" not in typed
    return {
        name: values[name]
        for name in options_of(Settings)
        if (values[name] != defaults[name] or name in typed)
        and name not in IDLE
        and not (is_built_in and name in ("data", "lines"))
    }
