"""The commands and their flags. Imports little, so that --help is quick."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import distgpt
from distgpt.errors import InputError
from distgpt.options import duration, flag, options_of, paths, suggestion
from distgpt.settings import ENGINES, READING, TOP, Sampling, Settings, Texts, WordOrNumber

METAVARS = {int: "N", float: "X", str: "TEXT", duration: "TIME", paths: "PATH"}


class Parser(argparse.ArgumentParser):
    def __init__(self, **details: Any) -> None:
        super().__init__(allow_abbrev=False, **details)

    def parse_known_args(self, *words: Any, **details: Any) -> Any:
        """argparse suggests a command or a choice for a misspelt one. This does so for flags."""
        arguments, unknown = super().parse_known_args(*words, **details)
        if unknown:
            hint = suggestion(unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee: {self.prog} --help")


def add_options(parser: Any, owner: Any) -> None:
    """A flag for each field of a dataclass. One that is not typed stays None."""
    groups = {"": parser}
    defaults = {field.name: field.default for field in dataclasses.fields(owner)}
    for name, option in options_of(owner).items():
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        details: dict[str, Any] = {"metavar": "|".join(option.choices) or METAVARS.get(option.kind)}
        if option.kind is bool:
            details = {"action": argparse.BooleanOptionalAction}
        elif option.kind is paths:
            details |= {"nargs": "+", "action": "extend"}
        elif isinstance(option, WordOrNumber):
            details["metavar"] += "|N"
        elif isinstance(option, Texts):
            details |= {"action": "append"}
        has_default = defaults[name] and defaults[name] is not dataclasses.MISSING
        help = f"{option.help} (default: {defaults[name]})" if has_default else option.help
        action = groups[option.group].add_argument(flag(name), help=help, **details)
        if option.choices:  # For argcomplete. The dataclass checks the value, so argparse is not told.
            action.completer = lambda choices=option.choices, **_: choices


def add_data_options(parser: Any, help: str) -> None:
    """--data, and those of training's flags that say how it is read."""
    group = parser.add_argument_group("data", "By default, --data is read as the run's text was.")
    group.add_argument("--data", nargs="+", action="extend", default=[], metavar="PATH", help=help)
    options = options_of(Settings)
    for name in READING:
        details = (
            {"action": argparse.BooleanOptionalAction} if options[name].kind is bool else {"metavar": "TEXT"}
        )
        group.add_argument(flag(name), help=options[name].help, **details)


def typed_options(arguments: argparse.Namespace, owner: Any) -> dict[str, Any]:
    return {name: value for name in options_of(owner) if (value := getattr(arguments, name)) is not None}


def add_slurm_options(parser: Any) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- TRAIN OPTIONS"
    for name, metavar, default, help in (
        ("--nodes", "N", "1", "machines"),
        ("--ntasks-per-node", "N", "1", "ranks on each"),
        ("--cpus-per-task", "N", None, "CPUs for each rank (default: whole nodes)"),
        ("--time-limit", "TIME", "8h", "of each turn in the queue"),
        ("--margin", "TIME", None, "save so long before the limit (default: a sixth of it, at most 5m)"),
        ("--partition", "NAME", None, "for sbatch"),
        ("--account", "NAME", None, "for sbatch"),
        ("--qos", "NAME", None, "for sbatch"),
        ("--mem", "SIZE", None, "for sbatch"),
        ("--mpi", "TYPE", None, "for srun: pmix for Open MPI, pmi2 for MPICH (default: the cluster's)"),
    ):
        shown = f"{help} (default: {default})" if default else help
        parser.add_argument(name, metavar=metavar, default=default, help=shown)


def is_run_as_module() -> bool:
    """Whether this process was started as `python -m distgpt`."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name == "distgpt.__main__"


def parsers(program: str) -> tuple[Parser, Parser]:
    """The parser of all commands, and that of `train`, which is the command if none is typed."""
    root = Parser(prog=program)
    commands = root.add_subparsers(dest="command", metavar="COMMAND")
    summaries = {}

    def command(name: str, summary: str) -> Any:
        summaries[name] = summary
        return commands.add_parser(name, description=f"{summary[0].upper()}{summary[1:]}.")

    def model_command(name: str, summary: str, has_json: bool = True, several: bool = False) -> Any:
        parser, help = command(name, summary), "a run's folder, or one checkpoint file"
        if several:
            parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=help)
        else:
            parser.add_argument("run", type=Path, metavar="RUN", help=help)
        parser.add_argument("--checkpoint", choices=("best", "last"), default="best", help="(default: best)")
        parser.add_argument("--engine", choices=ENGINES, default="compiled", help="(default: compiled)")
        if has_json:
            parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    train = command("train", "train a small GPT, on all of this machine's cores")
    train.add_argument("--version", action="version", version=f"distgpt {distgpt.__version__}")
    run = train.add_argument_group("run")
    run.add_argument("--config", type=Path, metavar="FILE", help="options in TOML; the command line wins")
    run.add_argument(
        "--run", type=Path, metavar="DIR", help="the run's folder (default: checkpoints/<data's name>)"
    )
    run.add_argument(
        "--resume", nargs="?", type=Path, const=True, metavar="RUN",
        help="go on with RUN, or with --run, or with the newest run of this data",
    )  # fmt: skip
    run.add_argument(
        "--init-from", type=Path, metavar="RUN", help="start from this run's weights, on other text"
    )
    run.add_argument(
        "--dry-run",
        action="store_true",
        help="print the settings and the expected duration, and train nothing",
    )
    run.add_argument(
        "--tensorboard", action=argparse.BooleanOptionalAction, help="also write event files for TensorBoard"
    )
    add_options(train, Settings)

    sample = model_command("sample", "write text with a trained model")
    add_options(sample, Sampling)
    sample.add_argument("--novelty", action="store_true", help="say how much is not in the training text")
    sample.add_argument("--new", action="store_true", help="only lines that the run's text lacks, each once")
    sample.add_argument(
        "--interactive", action="store_true", help="continue each line that you type, until Ctrl-D"
    )

    score = model_command("score", "give the log-probability of each text, line or record")
    score.add_argument("texts", nargs="*", metavar="TEXT", help="a text to score")
    add_data_options(score, "files or folders whose lines or records are scored; - reads a pipe")

    predict = model_command("predict", "list the likeliest tokens after a prompt")
    predict.add_argument("--prompt", default="", metavar="TEXT", help="(default: none, for a text's start)")
    predict.add_argument("--top", type=int, default=TOP, metavar="N", help=f"0: all (default: {TOP})")

    evaluate = model_command("eval", "measure a model's loss, beside an n-gram's")
    add_data_options(evaluate, "files or folders; - reads a pipe (default: the run's held-out text)")

    attention = model_command("attention", "draw what each head attends to")
    attention.add_argument("--prompt", required=True, metavar="TEXT", help="the text that the model reads")
    attention.add_argument("--layer", type=int, metavar="N", help="only this layer, counted from 0")
    attention.add_argument("--head", type=int, metavar="N", help="only this head, counted from 0")

    report = model_command(
        "report", "write one page about a run, or one that compares runs", has_json=False, several=True
    )
    report.add_argument(
        "--out", type=Path, metavar="PATH", help="(default: RUN/report.html, or comparison.html)"
    )
    report.add_argument("--prompt", metavar="TEXT", help="for its samples and maps (default: held-out text)")

    export = model_command("export", "write a model for transformers, llama.cpp or Ollama", has_json=False)
    export.add_argument("--format", choices=("hf", "gguf"), required=True, help="a folder, or one file")
    export.add_argument("--out", type=Path, required=True, metavar="PATH", help="which must not exist yet")

    check = command("check", "test the model's backward pass, after you have changed the model")
    check.add_argument("--engine", choices=ENGINES, default="compiled", help="python: compile nothing")

    status = command("status", "say how runs are doing")
    status.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    status.add_argument("--json", action="store_true", help="print an object, or for several runs a list")

    dataset = command("dataset", "write the built-in corpus of Portuguese sentences")
    dataset.add_argument("--count", type=int, default=85_000, metavar="N", help="(default: 85000)")
    dataset.add_argument("--seed", type=int, default=42, metavar="N", help="(default: 42)")
    dataset.add_argument("--out", type=Path, metavar="PATH", help="(default: under data/)")

    add_slurm_options(command("slurm", "print an sbatch script that trains through time limits"))

    train.usage = "%(prog)s [OPTIONS]"
    train.formatter_class = argparse.RawDescriptionHelpFormatter
    others = "".join(f"\n  {name:10} {summary}" for name, summary in summaries.items() if name != "train")
    train.description = (
        f"{train.description}\nWithout a command, {program} trains. The others have a --help too:\n{others}"
    )
    return root, train


def parse(words: Sequence[str], program: str) -> argparse.Namespace:
    root = parsers(program)[0]
    if words and words[0] == "slurm":  # argparse treats -- differently from one Python to the next.
        end = words.index("--") if "--" in words else len(words)
        return root.parse_args(words[:end], argparse.Namespace(options=list(words[end + 1 :])))
    return root.parse_args(words if words and not words[0].startswith("-") else ["train", *words])
