"""The entry point: reads the command, runs it, and turns what it raises into a message and a status."""

import importlib
import os
import sys

from distgpt.cli.output import discard, explain, tell, use_utf8
from distgpt.cli.parser import parse
from distgpt.options import Program

# Each is imported only when it is needed.
COMMANDS = {
    "train": "train.train",
    "sample": "commands.sample",
    "eval": "commands.evaluate",
    "attention": "attention.attention",
    "report": "commands.report",
    "export": "commands.export",
    "dataset": "commands.dataset",
    "status": "status.status",
    "slurm": "slurm.slurm",
}


def main() -> int:
    use_utf8()
    if sys.argv[0].endswith("launch.py"):
        Program.words = ("python", sys.argv[0])
    try:
        arguments = parse(sys.argv[1:], " ".join(map(os.path.basename, Program.words)))
        module, function = COMMANDS[arguments.command].split(".")
        return getattr(importlib.import_module(f"distgpt.cli.{module}"), function)(arguments) or 0
    except BrokenPipeError:  # As in `sample | head`: the reader has all that it wants.
        discard(sys.stdout)
        return 0
    except BaseException as error:
        message, status = explain(error)
        tell(message)
        return status
