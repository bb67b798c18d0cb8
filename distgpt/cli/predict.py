"""The `predict` command: the likeliest next tokens, each with a bar as long as its probability."""

import argparse

from distgpt.cli.commands import model_of
from distgpt.cli.output import show, show_json
from distgpt.cli.wrapping import width_of
from distgpt.data.vocabulary import BOS, EOS
from distgpt.inference.prediction import Prediction

BAR_COLUMNS = 50  # for a probability of 1
EIGHTHS = " ▏▎▍▌▋▊▉"


def predict(arguments: argparse.Namespace) -> None:
    predictions = model_of(arguments).predict(arguments.prompt, arguments.top)
    if arguments.json:
        show_json({"next": [vars(one) for one in predictions]})
        return
    labels = list(map(label_of, predictions))
    widest = max(map(width_of, labels))
    for label, one in zip(labels, predictions, strict=True):
        padding = " " * (widest - width_of(label))
        show(f"{label}{padding} {one.probability:7.2%} {bar(one.probability)}".rstrip())


def label_of(one: Prediction) -> str:
    """Quotes and escapes make a space or a newline visible."""
    text = one.token if one.token in (BOS, EOS) else repr(one.token)
    return f"{text} in {one.overlap + one.token!r}" if one.overlap else text


def bar(probability: float) -> str:
    whole, eighths = divmod(round(8 * BAR_COLUMNS * probability), 8)
    return "█" * whole + EIGHTHS[eighths]
