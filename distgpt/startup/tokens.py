"""--tokens: whether a new run reads characters or sub-words, and how many sub-words."""

import math
from typing import Any

from distgpt.data.corpus import Corpus, in_subwords, learn_tokens
from distgpt.errors import Logger, NoRoomError
from distgpt.startup.choosing import Chooser
from distgpt.startup.sharding import Machine
from distgpt.startup.sizes import Size, power_of_two, usual_length

# A run with one of these options keeps characters, so that the option means the same on any text.
SHAPE = ("preset", "layers", "heads", "width", "context")
SHORTEST_DOCUMENT, SHORTEST_LINE = 50, 12  # characters, on average. Lists of names and the like are shorter.
SHORTEST_TEXT = 100_000  # characters, both of the text and that the run has time for
# A small text that is read many times is soon memorised in sub-words, and characters then end up better.
SMALL_TEXT = 500_000  # characters
MOST_PASSES = 10  # over such a text, and fewer in proportion over a smaller one
LEAST_SAVING = 0.1  # as in `Learnt`
MOST_TOKENS = 32_768

REFERENCE = Size(4, 4, 96, 512, 4)  # The time is measured in the characters that this model would train on.


def with_tokens(
    given: dict[str, Any], corpus: Corpus, machine: Machine, log: Logger
) -> tuple[Corpus, str | int]:
    """A corpus of characters in the run's tokens, and the value that --tokens resolves to."""
    typed = given.get("tokens", "auto")
    size = subword_count(given, corpus, machine) if typed == "auto" else typed
    if size == "chars":
        return corpus, size
    vocabulary, saving = learn_tokens(corpus, int(size))
    if typed == "auto" and saving < LEAST_SAVING:
        return corpus, "chars"
    if typed != "auto" and len(vocabulary) < int(size):
        log(f"The text has enough for only {len(vocabulary):,} of the {size:,} tokens.")
    return in_subwords(corpus, vocabulary), size


def subword_count(given: dict[str, Any], corpus: Corpus, machine: Machine) -> str | int:
    """For `auto`: how many sub-words suit this text and time, or "chars" if none clearly pay."""
    chooser, text = Chooser(given, corpus, machine, has_parent=False), corpus.train.length
    if (
        not chooser.picks_size
        or given.keys() & set(SHAPE)
        or given.get("engine") == "python"
        or given.get("arch") == "classic"
        or given.get("windows") == "prefix"  # It looks for newlines, which may be inside sub-words.
        or text < SHORTEST_TEXT
        or usual_length(corpus, corpus.vocabulary.bos) < SHORTEST_DOCUMENT
        or usual_length(corpus, corpus.vocabulary.ids.get("\n", -1)) < SHORTEST_LINE
    ):
        return "chars"
    try:
        reach = chooser.tokens_for(chooser.drafted(REFERENCE, is_chosen=True))
    except NoRoomError:
        return "chars"
    if reach < SHORTEST_TEXT or (text < SMALL_TEXT and reach / text > MOST_PASSES * text / SMALL_TEXT):
        return "chars"
    # A larger run affords larger tables, but each token must occur often enough in the text to be learnt.
    size = 2 ** round(math.log2(min(16_384 * (reach / 8e6) ** 0.25, 2.5 * math.sqrt(text), MOST_TOKENS)))
    # A large alphabet, such as Chinese, needs the room, and its head is as large with characters.
    return max(int(size), power_of_two(len(corpus.vocabulary)))
