"""What the rules choose for larger texts and machines than this one. Nothing is trained.

Steps are timed on one core here, and then shared out among cores that this machine may not have.
"""

from array import array
from copy import replace
from typing import Any, NamedTuple
from unittest import mock

from harness import SCRATCH, machine, table

from distgpt.cluster.agreement import Hardware
from distgpt.data.bpe import BYTE_TOKENS, FIRST_LEARNT
from distgpt.data.corpus import Corpus
from distgpt.data.holdout import held_out_size
from distgpt.data.stream import Stream
from distgpt.data.vocabulary import BOS, EOS, Vocabulary
from distgpt.model.parameters import parameter_count
from distgpt.optim.schedule import Progress
from distgpt.options import duration
from distgpt.settings import Settings
from distgpt.startup import speed
from distgpt.startup.choosing import choose
from distgpt.startup.tokens import subword_count
from distgpt.system.formatting import format_duration
from distgpt.training import job

CASES = [
    (megabytes, limit, cores)
    for megabytes in (1, 76, 2000)
    for limit in ("1h", "8h")
    for cores in (2, 16, 64)
]
BYTES_A_CORE = 2 * 10**9
TOKEN_LENGTH = 3.7  # characters, about as in English novels
TIMINGS: dict[Any, Any] = {}  # Each shape is timed once, so that all rows rest on the same figures.


class ImaginedRun(NamedTuple):
    settings: Settings
    stopwatch: speed.Stopwatch
    corpus: Corpus


def corpus_of_length(tokens: int, vocabulary: Vocabulary) -> Corpus:
    """One document of equal tokens: the rules look only at lengths."""
    if not (path := SCRATCH / str(tokens)).exists():
        with path.open("wb") as file:
            file.truncate(2 * tokens)
            if vocabulary.is_subword:  # Its token 0 would begin a document.
                file.writelines(array("H", [FIRST_LEARNT]) * 10**6 for _ in range(tokens // 10**6 + 1))
    held_out = held_out_size(tokens)
    return Corpus(vocabulary, Stream(path, tokens - held_out), Stream(path, held_out), "", (), ())


def imagined_run(megabytes: int, limit: str, hardware: Hardware, **options: Any) -> ImaginedRun:
    def stopwatch_for(corpus: Corpus) -> speed.Stopwatch:
        stopwatch = speed.Stopwatch(corpus, hardware, print)
        stopwatch._known = TIMINGS
        return stopwatch

    corpus = corpus_of_length(megabytes * 10**6, Vocabulary.of("".join(map(chr, range(32, 127)))))
    given = {"data": ("text",), "workers": hardware.workers, "time": duration(limit)} | options
    with (
        mock.patch.object(speed, "free_memory", return_value=hardware.cores * BYTES_A_CORE),
        mock.patch.object(speed, "require_room"),
    ):
        if (tokens := subword_count(given, corpus, stopwatch_for(corpus))) != "chars":
            letters = (chr(0x4E00 + i) for i in range(int(tokens) - FIRST_LEARNT - 1))
            subwords = Vocabulary((BOS, EOS, *BYTE_TOKENS, *letters, " "), is_subword=True)
            corpus = replace(
                corpus_of_length(int(megabytes * 10**6 / TOKEN_LENGTH), subwords), spelled=corpus
            )
        stopwatch = stopwatch_for(corpus)
        return ImaginedRun(choose(given, corpus, stopwatch, tokens=tokens).settings, stopwatch, corpus)


def main() -> None:
    print(machine())
    shape_heading = "Layers, width, context, batch"
    row = table(
        "MB",
        "Time",
        "Cores",
        "Used",
        "Tokens",
        shape_heading,
        "Parameters",
        "Steps",
        "Passes",
        "Takes",
        "Memory",
    )
    for megabytes, limit, cores in CASES:
        settings, stopwatch, corpus = imagined_run(megabytes, limit, Hardware(1, cores, cores))
        seconds = stopwatch.seconds_left(settings, Progress())
        steps = min(settings.steps or float("inf"), seconds / stopwatch.step_seconds(settings))
        shape = settings.shape(len(corpus.vocabulary))
        row(
            megabytes,
            limit,
            cores,
            settings.workers,
            settings.tokens,
            f"{settings.layers}, {settings.width}, {settings.context}, {settings.batch}",
            f"{parameter_count(shape) / 1e6:.1f} M",
            f"{steps:,.0f}",
            f"{steps * settings.step_tokens / corpus.train.length:.2g}",
            format_duration(seconds),
            f"{job.memory_needed(settings, shape) / 1e9:.1f} GB",
        )


if __name__ == "__main__":
    main()
