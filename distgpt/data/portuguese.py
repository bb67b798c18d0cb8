"""The built-in corpus: short sentences of Brazilian Portuguese, drawn from templates.

A template is a row of slots, and a slot lists the phrases that may fill it. There is a template for each
gender and number of the subject, so that whatever is drawn agrees.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from distgpt.data import portuguese_words as words
from distgpt.errors import InputError
from distgpt.system.files import staged

BUILT_IN_NAME = "frases.txt"
MAX_LENGTH = 62  # With <BOS> and <EOS>, a sentence fits a context of 64.
MAX_COUNT = 500_000  # Nearer to all that the templates hold, most draws would be repeats.

Slot = Sequence[str]
Template = tuple[str, Sequence[Slot]]
"""A pattern for `str.format`, and the slots that fill it."""


def write_corpus(out: Path, count: int = 85_000, seed: int = 42) -> None:
    """Write `count` different sentences, one a line. The file appears whole or not at all."""
    text = "".join(f"{sentence}\n" for sentence in draw_sentences(count, seed))
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file, such as {out / BUILT_IN_NAME}.")
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is a pipe or a device. Name a file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with staged(out) as written:
            written.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from None


def draw_sentences(count: int, seed: int) -> list[str]:
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT:,}, not {count:,}.")
    generator = random.Random(seed)

    def pick[T](choices: Sequence[T]) -> T:
        """Of the generator's methods, only `random` is promised to be the same in every Python."""
        return choices[int(generator.random() * len(choices))]

    choices = list(templates())
    sentences: dict[str, None] = {}  # A set that keeps its order.
    while len(sentences) < count:
        pattern, slots = pick(choices)
        sentence = fill(pattern, [pick(slot) for slot in slots])
        if len(sentence) <= MAX_LENGTH:
            sentences[sentence] = None
    # Small templates run out early. Shuffling makes every part of the file like every other.
    return sorted(sentences, key=lambda _: generator.random())


def fill(pattern: str, phrases: Sequence[str]) -> str:
    sentence = pattern.format(*phrases)
    return sentence[0].upper() + sentence[1:]


def templates() -> Iterator[Template]:
    for form in range(4):
        for activity in words.ACTIVITIES:
            yield from _doing(form, activity)
        yield from _going(form)
        yield from _feeling(form)


def _doing(form: int, activity: words.Activity) -> Iterator[Template]:
    number = form // 2
    who, what, described = _subjects(form), _objects(activity), _described_objects(activity)
    do, does, did = activity.infinitive, activity.present[number], activity.past[number]
    will, was_going_to, is_ = ("vai", "vão")[number], ("ia", "iam")[number], ("está", "estão")[number]

    yield "{} {} {} {}.", (who, [does, did, f"{will} {do}"], described, activity.settings)
    yield "{}, {} {} {}.", (words.PAST_DAYS, who, [did], described)
    yield "{}, {} {} {} {}.", (words.FUTURE_DAYS, who, [will], [do], described)
    yield "Quando {}, {} {} {}.", (words.MOMENTS, who, [did], what)
    yield "Se {}, {} {} {} {}.", (words.CONDITIONS, who, [will], [do], what)
    yield "{}, então {} {} {}.", (words.CHANCES, who, [did], what)
    yield "{} não {} {} porque {}.", (who, [did], what, words.OBSTACLES)
    yield "{} {} {} {}, mas {}.", (who, [was_going_to], [do], what, words.OBSTACLES)
    yield "{} {} {}, mas {} {} {}.", (who, [is_], words.HINDRANCES, [will], [do], what)
    yield "Será que {} já {} {}?", (who, [did], described)


def _going(form: int) -> Iterator[Template]:
    for verb, preposition in words.JOURNEYS:
        went = [verb[form // 2]]
        where = [f"{preposition[place.gender]} {place.singular}" for place in words.PLACES]
        yield "{} {} {} {}.", (_subjects(form), went, where, words.TIMES)
        yield "{} {} {} quando {}.", (_subjects(form), went, where, words.MOMENTS)


def _feeling(form: int) -> Iterator[Template]:
    number = form // 2
    became, was = ("ficou", "ficaram")[number], ("estava", "estavam")[number]
    for mood in words.MOODS:
        who, adjective = _subjects(form), [mood.adjective[form]]
        yield "{} {} {} porque {}.", (who, [became], adjective, [cause[number] for cause in mood.causes])
        yield "{} {} {}, então {}.", (who, [was], adjective, [act[number] for act in mood.reactions])


def _subjects(form: int) -> list[str]:
    people = [f"{words.THE[form]} {noun[form]}" for noun in words.PEOPLE]
    pairs = itertools.product(words.POSSESSIVES, words.RELATIVES)
    return [*people, *(f"{whose[form]} {noun[form]}" for whose, noun in pairs), *words.NAMES.get(form, ())]


def _noun_phrases(activity: words.Activity) -> Iterator[tuple[str, int]]:
    """Each thing with each article, and the form that an adjective takes after it."""
    for gender, singular, plural in activity.things:
        yield f"{words.A[gender]} {singular}", gender
        yield f"{words.THE[gender]} {singular}", gender
        yield f"{words.THE[gender + 2]} {plural}", gender + 2


def _objects(activity: words.Activity) -> list[str]:
    return [phrase for phrase, _ in _noun_phrases(activity)]


def _described_objects(activity: words.Activity) -> list[str]:
    pairs = itertools.product(_noun_phrases(activity), activity.qualities)
    return [f"{phrase} {quality[form]}" for (phrase, form), quality in pairs]
