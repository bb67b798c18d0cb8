import hashlib
import math
import random
import re
import unicodedata

import pytest
from portuguese_check import is_well_formed

from distgpt.data.portuguese import MAX_COUNT, draw_sentences, fill, templates, write_corpus
from distgpt.errors import InputError


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "new" / "frases.txt"
    write_corpus(path)
    assert list(path.parent.iterdir()) == [path]
    return path.read_bytes()


def test_the_default_corpus_is_the_same_in_every_python(corpus):
    assert hashlib.sha256(corpus).hexdigest()[:16] == "fa710cfdaa40257f"


def test_sentences_are_distinct_short_and_well_formed(corpus):
    text = corpus.decode()
    *sentences, rest = text.split("\n")
    assert rest == ""
    assert len(sentences) == len(set(sentences)) == 85_000
    assert max(map(len, sentences)) <= 62
    assert unicodedata.is_normalized("NFC", text)
    assert not re.search(r"[^a-zA-Zàáâãçéêíóôõú ,.?\n]", text)
    assert all(map(is_well_formed, sentences[::10]))


@pytest.mark.parametrize("connective", ["quando", "porque", "mas", "se", "então"])
def test_connectives_are_frequent(corpus, connective):
    assert len(re.findall(rf"\b{connective}\b", corpus.decode().lower())) > 85_000 // 20


def test_the_seed_varies_the_sentences():
    assert draw_sentences(50, seed=1) == draw_sentences(50, seed=1) != draw_sentences(50, seed=2)


@pytest.mark.parametrize("count", [0, -1, MAX_COUNT + 1, 10**12])
def test_an_impossible_count_is_refused(tmp_path, count):
    with pytest.raises(InputError, match="--count must be from 1 to 500,000"):
        write_corpus(tmp_path / "out.txt", count)
    assert not list(tmp_path.iterdir())


def test_the_templates_hold_twice_the_largest_count():
    assert sum(math.prod(map(len, slots)) for _, slots in templates()) > 2 * MAX_COUNT


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        write_corpus(tmp_path, 5)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write .*out\.txt"):
        write_corpus(tmp_path / "file" / "out.txt", 5)


def test_the_check_accepts_every_phrase_of_every_template():
    generator = random.Random(0)
    for pattern, slots in templates():
        for place, slot in enumerate(slots):
            phrases = [generator.choice(each) for each in slots]
            for phrases[place] in slot:
                assert is_well_formed(fill(pattern, phrases)), fill(pattern, phrases)


@pytest.mark.parametrize(
    ("sentence", "right", "wrong"),
    [
        ("A menina comeu um bolo quente na feira.", "A menina", "O menina"),
        ("A menina comeu um bolo quente na feira.", "comeu", "comeram"),
        ("A menina comeu um bolo quente na feira.", "um bolo", "uma bolo"),
        ("A menina comeu um bolo quente na feira.", "um bolo", "um carro"),
        ("A menina comeu um bolo quente na feira.", "na feira", "no feira"),
        ("A menina comeu um bolo quente na feira.", "feira.", "feira"),
        ("A menina comeu um bolo quente na feira.", "A menina", "a menina"),
        ("Meus irmãos leem as revistas antigas no ônibus.", "antigas", "antigos"),
        ("Meus irmãos leem as revistas antigas no ônibus.", "antigas", "antiga"),
        ("Meus irmãos leem as revistas antigas no ônibus.", "Meus", "Meu"),
        ("Júlia estava cansada, então dormiu cedo.", "cansada", "cansado"),
        ("Júlia está com sono, mas vai lavar os pratos.", "vai", "vão"),
        ("Ontem, João pintou a porta velha.", "pintou", "vai pintar"),
        ("Ontem, João pintou a porta velha.", "João", "Joao"),
        ("As alunas foram à padaria de manhã.", "à", "ao"),
        ("As alunas ficaram nervosas porque perderam o trem.", "perderam", "perdeu"),
        ("Será que Pedro já vendeu o violão usado?", "?", "."),
    ],
)
def test_the_check_refuses_one_mistake(sentence, right, wrong):
    assert is_well_formed(sentence)
    assert not is_well_formed(sentence.replace(right, wrong, 1))


def test_the_check_refuses_stumps():
    assert not any(map(is_well_formed, ["", ".", "A menina", "Quando a"]))
