"""The `score` command: a row for each text, as a table or as JSON, printed as the scores arrive."""

import argparse
import contextlib
import json
from collections.abc import Iterable
from itertools import batched

from distgpt.cli.commands import model_of, reading_options
from distgpt.cli.output import escaped, log, show
from distgpt.errors import InputError
from distgpt.inference.text_scores import Score

ROWS_TOGETHER = 256  # in one write
HEADER = f"{'log_prob':>10} {'loss':>7} {'unknown':>7}  text"


def score(arguments: argparse.Namespace) -> None:
    if not (arguments.texts or arguments.data):
        raise InputError(
            "Nothing to score. Give texts after the run, or --data FILE, or --data - for a pipe."
        )
    model = model_of(arguments)
    rows = unscored = 0
    with contextlib.closing(
        model.scores(arguments.texts, data=arguments.data, **reading_options(arguments))
    ) as scores:
        # The heading goes with the first rows, so that a file that cannot be read prints only its error.
        for some in batched(scores, ROWS_TOGETHER, strict=False):
            if arguments.json:
                show((",\n" if rows else '{"scores": [\n') + json_rows(some), end="")
            else:
                show(("" if rows else HEADER + "\n") + "\n".join(map(table_row, some)))
            rows += len(some)
            unscored += sum(one.unknown_chars > 0 for one in some)
    if arguments.json:
        show("\n]}" if rows else '{"scores": []}')
    elif not rows:
        show(HEADER)
    if unscored:
        log(f"No score for {unscored:,} of {rows:,} texts, which have characters that the model lacks.")


def table_row(one: Score) -> str:
    text = one.text.replace("\n", "\\n")  # A record of several lines keeps to one row.
    if one.log_prob is None:
        return f"{'-':>10} {'-':>7} {one.unknown_chars:7}  {text}"
    return f"{one.log_prob:10.3f} {one.loss:7.4f} {0:7}  {text}"


def json_rows(scores: Iterable[Score]) -> str:
    """One object a line. Quotes in a text are escaped, so the pattern matches only between objects."""
    objects = json.dumps([vars(one) for one in scores], ensure_ascii=False)[1:-1]
    return "  " + escaped(objects.replace('}, {"text": ', '},\n  {"text": '))
