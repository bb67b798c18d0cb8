import pytest

from distgpt.data.vocabulary import Vocabulary
from distgpt.errors import InputError


def test_characters_are_sorted_and_the_markers_come_last():
    vocabulary = Vocabulary.of("é🙂baab")
    assert vocabulary.tokens == ("a", "b", "é", "🙂", "<BOS>", "<EOS>")
    assert (len(vocabulary), vocabulary.bos, vocabulary.eos) == (6, 4, 5)
    assert vocabulary.encode("b🙂a") == [1, 3, 0]
    assert vocabulary.decode([4, 1, 3, 0, 5]) == "b🙂a"


def test_text_cannot_spell_a_marker():
    vocabulary = Vocabulary.of("<EOS>")
    ids = vocabulary.encode("<EOS>")
    assert len(ids) == 5
    assert vocabulary.decode(ids) == "<EOS>"


def test_extending_keeps_ids_wherever_the_markers_are():
    vocabulary = Vocabulary(("<EOS>", "z", "<BOS>")).extended("bza")
    assert vocabulary.tokens == ("<EOS>", "z", "<BOS>", "a", "b")
    assert (vocabulary.bos, vocabulary.eos) == (2, 0)


def test_unknown_characters_are_named_once_each():
    with pytest.raises(InputError) as error:
        Vocabulary.of("ab").encode("aç\tç")
    assert "lacks 'ç' (U+00E7), '\\t' (U+0009)." in str(error.value)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (("a", "<BOS>"), "lacks <EOS>"),
        (("a", "a", "<BOS>", "<EOS>"), "'a' more than once"),
        (("<BOS>", "<BOS>", "<EOS>"), "more than once"),
        *(
            ((token, "<BOS>", "<EOS>"), "not one Unicode character")
            for token in ("ab", "", "\ud800", 7, ["a"])
        ),
    ],
)
def test_a_malformed_list_is_refused(tokens, message):
    with pytest.raises(InputError, match=message):
        Vocabulary(tokens)


def test_ids_must_fit_sixteen_bits():
    characters = [chr(0x20000 + index) for index in range(65_534)]
    assert len(Vocabulary.of(characters[1:])) == 65_535
    with pytest.raises(InputError, match="65,536 tokens, and the limit is 65,535"):
        Vocabulary.of(characters)
