"""Learning sub-words, and encoding with them."""

import json
import pickle
import random
from itertools import pairwise

import pytest

from distgpt.data import bpe, subwords
from distgpt.data.subwords import learn_subwords
from distgpt.data.vocabulary import Vocabulary
from distgpt.errors import InputError

AWKWARD = [*"\u2581\u2585\0\t\r\n🙂\ufffd\u0303猫", "<s>", "<unk>", "<0x41>", "<EOS>", "<BOS>", "   ", "\t\t"]


def chinese(length):
    """Words of thousands of different characters, and no spaces."""
    rng = random.Random(0)
    characters = [chr(0x4E00 + int(3000 ** rng.random())) for _ in range(9000)]
    words = ["".join(rng.choices(characters, k=rng.randint(1, 3))) for _ in range(3000)]
    return "".join(words[int(3000 ** rng.random()) - 1] for _ in range(length))


@pytest.fixture(scope="module", params=["prose", "chinese", "awkward"])
def learnt(request, sentences):
    """A text, and the vocabulary learnt from it."""
    text = chinese(20_000) if request.param == "chinese" else sentences.read_text(encoding="utf-8")
    if request.param == "awkward":
        rng = random.Random(0)
        text = "".join(word + rng.choice([" ", *AWKWARD]) for word in text.split())
    return text, learn_subwords([text], 500)


def merged_by_definition(vocabulary, text):
    parts = list(text)
    while ranked := [
        (vocabulary.ids[a + b], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in vocabulary.ids
    ]:
        _, i = min(ranked)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    spelled = (
        [part] if part in vocabulary.ids else [f"<0x{b:02X}>" for b in part.encode()] for part in parts
    )
    return [vocabulary.ids[token] for tokens in spelled for token in tokens]


def test_any_text_comes_back_and_keeps_its_count_of_characters(learnt):
    (text, vocabulary), rng = learnt, random.Random(1)
    assert len(vocabulary) == 500 and vocabulary.encode("") == []
    for _ in range(100):
        start, character = rng.randrange(len(text)), chr(rng.randrange(0xE000, 0x110000))
        mixed = "".join(rng.choices([*AWKWARD, character, *[text[start : start + 20]] * 5], k=8))
        ids = vocabulary.encode(mixed)
        assert ids == merged_by_definition(vocabulary, mixed)
        assert vocabulary.decode(ids) == mixed and vocabulary.characters_in(ids) == len(mixed)
        assert not {vocabulary.bos, vocabulary.eos} & set(ids)


def test_pieces_have_the_tokens_of_the_whole_wherever_the_chunks_end(learnt):
    (text, vocabulary), rng = learnt, random.Random(2)
    text = text[:3000]
    for size in (1, 7, 500):
        ends = [0, *sorted(rng.choices(range(len(text)), k=40)), len(text)]
        pieces = list(vocabulary.pieces((text[a:b] for a, b in pairwise(ends)), size))
        assert pieces == list(vocabulary.pieces([text], size)) and max(map(len, pieces)) < size + 100
        assert [token for ids in vocabulary.encode_many(pieces) for token in ids] == vocabulary.encode(text)


def test_a_long_text_is_encoded_as_if_in_one_piece(learnt, monkeypatch):
    text, vocabulary = learnt
    in_pieces = vocabulary.encode(text)
    monkeypatch.setattr(bpe, "PIECE", len(text))
    assert in_pieces == vocabulary.encode(text)


def test_text_with_no_place_to_cut_is_still_cut(monkeypatch):
    monkeypatch.setattr(bpe, "LONGEST_PIECE", 64)
    assert list(learn_subwords(["aaaa aa"], 300).pieces(["a" * 130], 10)) == ["a" * 64, "a" * 64, "aa"]


def test_learning_is_silent_and_the_same_on_any_number_of_cores(learnt, monkeypatch, capfd):
    text, vocabulary = learnt
    for cores in (1, 5):
        monkeypatch.setattr(subwords, "usable_cores", lambda cores=cores: cores)
        assert learn_subwords([text], 500) == vocabulary
    assert capfd.readouterr() == ("", "")


def test_indentation_and_line_ends_become_tokens():
    vocabulary = learn_subwords(["\t\tif x:\n", "        pass\n\n"] * 5, 300)
    assert {"\t\t", ":\n", "\n\n", "    "} <= set(vocabulary.tokens)


@pytest.mark.parametrize("texts", [[], [""], ["\0"], ["\n"], ["ab ab"]])
def test_a_text_that_cannot_fill_the_vocabulary_gives_a_smaller_one(texts):
    vocabulary = learn_subwords(texts, 4096)
    assert len(vocabulary) < 300 and vocabulary.decode(vocabulary.encode("ab é\n")) == "ab é\n"


def test_it_is_stored_as_plain_data_and_pickles(learnt):
    text, vocabulary = learnt
    ids = vocabulary.encode(text)
    stored = Vocabulary.from_stored(json.loads(json.dumps(vocabulary.stored())))
    assert stored == vocabulary == pickle.loads(pickle.dumps(vocabulary)) and stored.encode(text) == ids
    assert Vocabulary.of("ab").stored() == ["a", "b", "<BOS>", "<EOS>"]


def test_malformed_data_and_sizes_are_refused():
    tokens = learn_subwords(["ab ab"], 300).stored()["bpe"]
    additions = ["", "ab", "\0", "\u2581a", "\ud800", "a" * 65, 7, ["a"]]
    lists = [tokens[1:], *([*tokens, token] for token in additions)]
    for data in [None, "ab", {}, {"bpe": "ab"}, {"bpe": tokens, "more": 1}, *({"bpe": one} for one in lists)]:
        with pytest.raises(InputError, match="The vocabulary"):
            Vocabulary.from_stored(data)
    for size in (299, 65_536):
        with pytest.raises(InputError, match="300 to 65,535"):
            learn_subwords(["ab"], size)
    with pytest.raises(InputError, match="not a character"):
        Vocabulary.from_stored({"bpe": tokens}).encode("a\udcff")
