"""The `sample` command: text as it is written, from one prompt or from each line that is typed."""

import argparse
import contextlib
import dataclasses
import importlib
import io
import sys
from copy import replace

from distgpt.cli.commands import model_of
from distgpt.cli.output import log, show, show_json, write
from distgpt.cli.parser import typed_options
from distgpt.errors import InputError
from distgpt.inference.trained_model import TrainedModel
from distgpt.settings import Sampling

BETWEEN_PASSAGES = "-" * 40 + "\n"
ASK = "> "


def sample(arguments: argparse.Namespace) -> None:
    sampling = Sampling(**typed_options(arguments, Sampling))
    # A shell passes \n on as two characters. Either reading stops a sample, as the text may be source code.
    unescaped = (stop.replace("\\n", "\n").replace("\\t", "\t") for stop in sampling.stop)
    sampling = replace(sampling, stop=tuple(dict.fromkeys([*sampling.stop, *unescaped])))
    (interact if arguments.interactive else show_samples)(model_of(arguments), sampling, arguments)


def show_samples(model: TrainedModel, sampling: Sampling, arguments: argparse.Namespace) -> None:
    if arguments.json or arguments.new:
        samples = model.sample(**vars(sampling), new=arguments.new)
    else:
        samples = stream_samples(model, sampling, keep=arguments.novelty)
    novelty = model.novelty(samples, sampling.prompt) if arguments.novelty and samples else None
    if arguments.json:
        result = {"samples": samples} | (dataclasses.asdict(novelty) if novelty else {})
        show_json(result, indent=None if arguments.interactive else 2)
        return
    if arguments.new and samples:
        show("\n".join(samples))
    if novelty:
        log(str(novelty))  # Not among the samples, which may be going to a file.


def stream_samples(model: TrainedModel, sampling: Sampling, keep: bool) -> list[str]:
    """Prints each sample as it is written. Returns them too, if asked to `keep` them."""
    writer, kept = model.writer(sampling), []
    between = "" if model.settings.lines else BETWEEN_PASSAGES
    unprinted, parts = writer.prompt, [writer.prompt]
    try:
        with contextlib.closing(writer.pieces(range(writer.count))) as pieces:
            for piece in pieces:
                show(unprinted + ("\n" if piece is None else piece), end="")
                unprinted = between + writer.prompt if piece is None else ""
                if keep and piece is None:
                    kept.append("".join(parts))
                    parts = [writer.prompt]
                elif keep and piece:
                    parts.append(piece)
    except KeyboardInterrupt:
        write(sys.stdout, "\n")  # So that what comes next starts on a line of its own.
        raise
    return kept


def interact(model: TrainedModel, sampling: Sampling, arguments: argparse.Namespace) -> None:
    """--prompt comes before each line. Ctrl-C ends a sample, and the end of the input ends the program."""
    model.opening(sampling.prompt)  # A --prompt that the model cannot read would fail with every line.
    if sys.stdin is None:
        return
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="replace")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` line editing and a history.
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        log(f"Type the start of a text. Ctrl-C ends a sample, and {end} the program.")
    while True:
        try:
            if (line := read_line()) is None:
                return
            options = replace(sampling, prompt=sampling.prompt + line, count=sampling.count or 1)
            show_samples(model, options, arguments)
        except InputError as error:
            log(f"error: {error}")
        except KeyboardInterrupt:
            pass


def read_line() -> str | None:
    """None at the end of the input. Only a terminal is shown a prompt, and never by way of a redirection."""
    is_typed = sys.stdin.isatty()
    try:
        if is_typed and sys.stdout.isatty():
            return input(ASK)
        if is_typed:
            write(sys.stderr, ASK)
        return input().removesuffix("\r")
    except (EOFError, KeyboardInterrupt) as error:
        if is_typed:
            log("")
        if isinstance(error, EOFError):
            return None
        raise
