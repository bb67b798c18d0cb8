# PYTHON_ARGCOMPLETE_OK
"""The entry point: reads the command, runs it, and turns what it raises into a message and a status."""

__lazy_modules__ = [  # A command loads only what it needs.
    "distgpt.cli.attention",
    "distgpt.cli.commands",
    "distgpt.cli.completion",
    "distgpt.cli.predict",
    "distgpt.cli.sample",
    "distgpt.cli.score",
    "distgpt.cli.slurm",
    "distgpt.cli.status",
    "distgpt.cli.train",
]

import argparse
import os
import sys

from distgpt.cli.attention import attention
from distgpt.cli.commands import check, dataset, evaluate, export, report
from distgpt.cli.completion import complete
from distgpt.cli.output import discard, explain, log, use_utf8
from distgpt.cli.parser import is_run_as_module, parse
from distgpt.cli.predict import predict
from distgpt.cli.sample import sample
from distgpt.cli.score import score
from distgpt.cli.slurm import slurm
from distgpt.cli.status import status
from distgpt.cli.train import train
from distgpt.options import Program


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    match arguments.command:
        case "train":
            return train(arguments)
        case "status":
            return status(arguments)
        case "check":
            return check(arguments)
        case "sample":
            sample(arguments)
        case "score":
            score(arguments)
        case "predict":
            predict(arguments)
        case "eval":
            evaluate(arguments)
        case "attention":
            attention(arguments)
        case "report":
            report(arguments)
        case "export":
            export(arguments)
        case "dataset":
            dataset(arguments)
        case "slurm":
            slurm(arguments)
    return 0


def main() -> int:
    if "_ARGCOMPLETE" in os.environ:  # The shell is asking for completions.
        return complete()
    use_utf8()
    if sys.argv[0].endswith("launch.py"):
        Program.words = ("python", sys.argv[0])
    elif is_run_as_module():
        Program.words = ("python", "-m", "distgpt")
    try:
        return run(parse(sys.argv[1:], " ".join(map(os.path.basename, Program.words))))
    except BrokenPipeError:  # As in `sample | head`: the reader has all that it wants.
        discard(sys.stdout)
        return 0
    except BaseException as error:
        message, exit_status = explain(error)
        log(message)
        return exit_status
