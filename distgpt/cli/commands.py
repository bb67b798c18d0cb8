"""The commands that are too short for a file of their own, and what all that use a model share."""

import argparse
import dataclasses
from typing import Any

from distgpt import api
from distgpt.cli.output import log, show, show_json
from distgpt.data.portuguese import write_corpus
from distgpt.inference.ngram import comparison
from distgpt.runs.text import built_in_path
from distgpt.settings import READING
from distgpt.system.formatting import display_path


def model_of(arguments: argparse.Namespace) -> api.TrainedModel:
    return api.load(arguments.run, checkpoint=arguments.checkpoint, engine=arguments.engine, tell=log)


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in READING}


def evaluate(arguments: argparse.Namespace) -> None:
    result = model_of(arguments).evaluate(arguments.data, **reading_options(arguments))
    if result.unknown_chars:
        log(f"Left out {result.unknown_chars:,} characters that the model's vocabulary lacks.")
    if arguments.json:
        show_json(dataclasses.asdict(result))
        return
    show(
        f"loss {result.loss:.4f} nats a character | {result.bits_per_char:.4f} bits | "
        f"perplexity {result.perplexity:.3f} | {result.chars:,} characters"
    )
    if result.ngram_loss is not None and result.ngram_share is not None:
        show(comparison(result.loss, result.ngram_loss, result.ngram_share))


def report(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("prompt", "checkpoint", "engine")}
    show(f"Wrote {display_path(api.report(arguments.runs, arguments.out, **options, tell=log))}")


def export(arguments: argparse.Namespace) -> None:
    # The weights are only copied, so nothing needs compiling.
    model = api.load(arguments.run, checkpoint=arguments.checkpoint, engine="python", tell=log)
    for path in model.export(arguments.format, arguments.out):
        show(f"Wrote {display_path(path)}")


def check(arguments: argparse.Namespace) -> int:
    findings = api.check(engine=arguments.engine, tell=log)
    for finding in findings:
        show(f"{'ok   ' if finding.is_right else 'WRONG'} {finding.text}")
    return 0 if all(finding.is_right for finding in findings) else 1


def dataset(arguments: argparse.Namespace) -> None:
    out = arguments.out or built_in_path()
    out.parent.mkdir(parents=True, exist_ok=True)
    write_corpus(out, arguments.count, arguments.seed)
    show(f"Wrote {arguments.count:,} sentences to {out}.")
