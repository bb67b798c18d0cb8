"""Copies of a text, and passages that would be on both sides of the split."""

import random
import textwrap

import pytest
from test_text_corpus import load as load
from test_text_corpus import sides
from test_text_corpus import write as write

from distgpt.data import matching
from distgpt.data.matching import letters_of, matches
from distgpt.runs.text import describe_files


def prose(seed, words):
    rng = random.Random(seed)
    text = " ".join("".join(rng.choices("abcdefgãé", k=rng.randint(1, 8))) for _ in range(words))
    return textwrap.fill(text, 70) + "\n"


def shared_passages(corpus, length=100):
    """Those of the held-out text that the training text has too, white space aside."""
    training, held = ("".join("".join(side).split()) for side in sides(corpus))
    assert len(held) > 10 * length
    return [start for start in range(0, len(held) - length, 7) if held[start : start + length] in training]


def told(corpus):
    lines = []
    describe_files(corpus, lines.append, lines.append)
    return "\n".join(line for line in lines if line.startswith("Repeats:"))


BOOK = prose(1, 12_000)


@pytest.mark.parametrize("most_indexed", [10**6, 300])
def test_matching_finds_planted_passages_to_the_letter(tmp_path, monkeypatch, most_indexed):
    monkeypatch.setattr(matching, "MAX_INDEXED", most_indexed)
    monkeypatch.setattr(matching, "BLOCK", 500)
    rng = random.Random(1)
    for _ in range(50):
        source = "".join(rng.choices("abcd", k=3000))
        length = rng.randint(80 if most_indexed > 3000 else 500, 1000)
        first, before = rng.randint(0, 3000 - length), rng.randint(0, 200)
        text = "x" * before + source[first : first + length] + "y" * rng.randint(0, 200)
        with letters_of([text], tmp_path, "") as searched, letters_of([source], tmp_path, "") as indexed:
            assert list(matches(searched, indexed, 80)) == [(before, before + length, first)]


@pytest.mark.parametrize(
    "copy", [BOOK, BOOK.replace("\n", "\r\n"), textwrap.fill(BOOK, 41)], ids=["equal", "crlf", "wrapped anew"]
)
def test_copies_of_a_book_train_as_one(write, load, copy):
    one, three = load(write("a", BOOK)), load(write("a", BOOK), write("b", copy), write("c", copy))
    assert three.fingerprint == one.fingerprint and not told(one)
    assert "(66.7%) repeat long passages" in told(three)


def test_a_copy_leaves_only_its_header_and_footer_also_within_one_file(write, load):
    corpus = load(write("a", BOOK + "SECOND EDITION\n" + textwrap.fill(BOOK, 50) + "\nTHE END\n"))
    assert sorted("".join(map("".join, sides(corpus)))) == sorted(BOOK + "SECOND EDITION\nTHE END\n")
    assert not shared_passages(corpus)


def test_an_edition_with_many_small_changes_is_not_trained_on_where_it_is_held_out(write, load):
    edition = "".join(BOOK[start : start + 300] + "Z" for start in range(5000, len(BOOK), 300))
    paths = write("a", BOOK), write("b", edition)
    assert shared_passages(load(*paths, old_split=True))
    corpus = load(*paths)
    assert not shared_passages(corpus) and "are not trained on" in told(corpus)
    assert corpus.validation.length == load(*paths, old_split=True).validation.length


def test_boilerplate_is_learnt_and_not_scored(write, load):
    notice = prose(2, 40)
    corpus = load(write("a", "".join(notice + prose(seed, 100) for seed in range(3, 153))))
    assert not shared_passages(corpus) and "are not scored" in told(corpus)
    assert sides(corpus)[0][0].count(notice) > 120


def test_a_copy_of_the_validation_text_is_not_trained_on(write, load):
    held = prose(2, 2000)
    corpus = load(write("a", BOOK), write("b", "A HEADER\n" + held), validation=[write("c", held)])
    assert sides(corpus) == ([BOOK, "A HEADER\n"], [held])


def test_tail_keeps_its_exact_cut_and_says_what_share_is_in_training(write, load):
    text = BOOK[:38_000] + BOOK[:1999] + "\n"
    corpus = load(write("a", text), holdout="tail")
    assert sides(corpus) == ([text[:36_000]], [text[36_000:]])
    assert "50.0% of the held-out text is also in training" in told(corpus)


def test_a_toy_pattern_stays_as_it_is(write, load):
    corpus = load(write("a", "hello world\n" * 1000))
    assert corpus.train.length + corpus.validation.length == 12_004
    assert "of the held-out text is also in training" in told(corpus)


def test_short_documents_are_held_out_whole_and_their_copies_with_them(write, load, tmp_path):
    poems = [prose(seed, 50) for seed in range(200)]
    for number, poem in enumerate(poems + random.Random(1).sample(poems, 100)):
        write(f"poems/{number:03}", poem)
    corpus = load(tmp_path / "poems")
    training, held = map(set, sides(corpus))
    assert corpus.short_documents and not load(write("book", BOOK)).short_documents
    assert training | held == set(poems) and not training & held and 10 < len(held) < 30
