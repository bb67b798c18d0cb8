"""Judges whether a sentence belongs to the grammar of the built-in corpus.

It shares the generator's word lists but none of its templates, so each checks the other. It is strict:
good Portuguese with other words or patterns is refused too. But any object may have or lack its adjective
and its setting, and length is not judged.
"""

import re
from collections.abc import Iterable
from functools import cache

from distgpt.data import portuguese_words as words


def is_well_formed(sentence: str) -> bool:
    if not sentence[:1].isupper():
        return False
    spellings = (sentence, sentence[0].lower() + sentence[1:])  # Only a name keeps its capital.
    return any(grammar.fullmatch(spelling) for grammar in _grammars() for spelling in spellings)


def _any(choices: Iterable[str]) -> str:
    return "(?:" + "|".join(choices) + ")"


@cache
def _grammars() -> list[re.Pattern[str]]:
    return [re.compile(_grammar(gender, plural)) for gender in (0, 1) for plural in (False, True)]


def _object(activity: words.Activity) -> str:
    phrases = []
    for noun in activity.things:
        singular = ("(?:o|um)", "(?:a|uma)")[noun.gender] + " " + noun.singular
        plural = ("os", "as")[noun.gender] + " " + noun.plural
        for phrase, form in ((singular, noun.gender), (plural, noun.gender + 2)):
            adjective = _any(quality[form] for quality in activity.qualities)
            phrases.append(f"{phrase}(?: {adjective})?")
    return _any(phrases)


def _grammar(gender: int, plural: bool) -> str:
    """Every sentence whose subject has this gender and number."""
    form = gender + 2 * plural

    def agreeing(entries: Iterable[words.Forms]) -> str:
        return _any(entry[form] for entry in entries)

    def conjugated(entries: Iterable[words.Forms]) -> str:
        return _any(entry[plural] for entry in entries)

    def predicate(verb: str) -> str:
        return _any(
            verb.format(do=each.infinitive, does=each.present[plural], did=each.past[plural])
            + f" {_object(each)}(?: {_any(each.settings)})?"
            for each in words.ACTIVITIES
        )

    who = _any(
        [
            f"{words.THE[form]} {agreeing(words.PEOPLE)}",
            f"{agreeing(words.POSSESSIVES)} {agreeing(words.RELATIVES)}",
            *(() if plural else words.NAMES[gender]),
        ]
    )
    will, would, is_, was, became = (
        ("vão", "iam", "estão", "estavam", "ficaram") if plural else ("vai", "ia", "está", "estava", "ficou")
    )
    did, do = predicate("{did}"), predicate("{do}")
    went = _any(
        f"{verb[plural]} {preposition[place.gender]} {place.singular}"
        for verb, preposition in words.JOURNEYS
        for place in words.PLACES
    )
    statements = [
        f"{who} " + predicate(_any(["{does}", "{did}", will + " {do}"])),
        f"{_any(words.PAST_DAYS)}, {who} {did}",
        f"{_any(words.FUTURE_DAYS)}, {who} {will} {do}",
        f"quando {_any(words.MOMENTS)}, {who} {did}",
        f"se {_any(words.CONDITIONS)}, {who} {will} {do}",
        f"{_any(words.CHANCES)}, então {who} {did}",
        f"{who} não {did} porque {_any(words.OBSTACLES)}",
        f"{who} {would} {do}, mas {_any(words.OBSTACLES)}",
        f"{who} {is_} {_any(words.HINDRANCES)}, mas {will} {do}",
        f"{who} {went} (?:{_any(words.TIMES)}|quando {_any(words.MOMENTS)})",
    ]
    for mood in words.MOODS:
        statements.append(f"{who} {became} {mood.adjective[form]} porque {conjugated(mood.causes)}")
        statements.append(f"{who} {was} {mood.adjective[form]}, então {conjugated(mood.reactions)}")
    return rf"{_any(statements)}\.|será que {who} já {did}\?"
