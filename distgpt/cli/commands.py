"""The commands that use a trained model, or write the built-in corpus."""

import argparse
import dataclasses

from distgpt.cli.output import show, show_json, tell
from distgpt.cli.parser import typed_options
from distgpt.settings import Sampling
from distgpt.text.portuguese import write_corpus
from distgpt.training.texts import built_in_path
from distgpt.use.trained import TrainedModel, load_model


def model_of(arguments: argparse.Namespace) -> TrainedModel:
    return load_model(arguments.run, arguments.checkpoint, arguments.engine, tell)


def sample(arguments: argparse.Namespace) -> None:
    sampling = Sampling(**typed_options(arguments, Sampling))
    model = model_of(arguments)
    if arguments.json:
        show_json({"samples": list(model.samples(sampling))})
        return
    for number, text in enumerate(model.samples(sampling)):
        show(f"{'-' * 40}\n{text}" if number and not model.settings.lines else text)


def evaluate(arguments: argparse.Namespace) -> None:
    result = model_of(arguments).evaluate(arguments.data, arguments.encoding)
    if result.unknown_chars:
        tell(f"Left out {result.unknown_chars:,} characters that the model's vocabulary lacks.")
    if arguments.json:
        show_json(dataclasses.asdict(result))
    else:
        show(
            f"loss {result.loss:.4f} nats a character | {result.bits_per_char:.4f} bits | "
            f"perplexity {result.perplexity:.3f} | {result.chars:,} characters"
        )


def dataset(arguments: argparse.Namespace) -> None:
    out = arguments.out or built_in_path()
    out.parent.mkdir(parents=True, exist_ok=True)
    write_corpus(out, arguments.count, arguments.seed)
    show(f"Wrote {arguments.count:,} sentences to {out}.")
