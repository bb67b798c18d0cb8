"""What the rules choose for larger texts and machines than this one. Nothing is trained.

Steps are timed on one core here, and then shared out among cores that this machine may not have.
"""

import time
from unittest import mock

from harness import SCRATCH, machine, table

from distgpt.cluster.ranks import ALONE
from distgpt.data.corpus import Corpus
from distgpt.data.holdout import held_out_size
from distgpt.data.stream import Stream
from distgpt.data.vocabulary import Vocabulary
from distgpt.model.parameters import parameter_count
from distgpt.optim.schedule import Progress
from distgpt.options import duration
from distgpt.startup import speed
from distgpt.startup.choosing import choose
from distgpt.system.formatting import format_duration
from distgpt.training.job import memory_needed

CASES = (
    (1, "10m", 2), (1, "8h", 64), (30, "1h", 8),
    (300, None, 16), (300, "8h", 2), (300, "8h", 16), (300, "8h", 64),
)  # fmt: skip
BYTES_A_CORE = 2 * 10**9


def corpus_of_length(characters: int) -> Corpus:
    """One document of equal tokens, in a sparse file: the rules look only at lengths."""
    with (path := SCRATCH / str(characters)).open("wb") as file:
        file.truncate(2 * characters)
    held_out, vocabulary = held_out_size(characters), Vocabulary.of("".join(map(chr, range(32, 97))))
    return Corpus(vocabulary, Stream(path, characters - held_out), Stream(path, held_out), "", (), ())


def main() -> None:
    print(machine())
    shape_heading = "Layers, width, context, batch"
    row = table(
        "MB", "Time", "Cores", "Used", shape_heading, "Parameters", "Steps", "Passes", "lr", "Takes", "Memory"
    )
    for megabytes, limit, cores in CASES:
        corpus = corpus_of_length(megabytes * 10**6)
        given = {"data": ("text",), "workers": cores} | ({"time": duration(limit)} if limit else {})
        with (
            mock.patch.object(time, "perf_counter", time.process_time),  # Other programs do not count.
            mock.patch.object(speed, "usable_cores", return_value=cores),
            mock.patch.object(speed, "free_memory", return_value=cores * BYTES_A_CORE),
        ):
            stopwatch = speed.Stopwatch(corpus, ALONE, print)
            settings = choose(given, corpus, cores, stopwatch).settings
            seconds = stopwatch.seconds_left(settings, Progress())
            steps = min(settings.steps or float("inf"), seconds / stopwatch.step_seconds(settings))
        shape = settings.shape(len(corpus.vocabulary))
        row(
            megabytes,
            limit or "none",
            cores,
            settings.workers,
            f"{settings.layers}, {settings.width}, {settings.context}, {settings.batch}",
            f"{parameter_count(shape) / 1e6:.1f} M",
            f"{steps:,.0f}",
            f"{steps * settings.step_tokens / corpus.train.length:.2g}",
            f"{settings.lr:g}",
            format_duration(seconds),
            f"{memory_needed(settings, shape) / 1e9:.1f} GB",
        )


if __name__ == "__main__":
    main()
