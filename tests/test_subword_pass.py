"""The third pass over a text: from characters to sub-words."""

import io
import random
import tracemalloc

import pytest
from processes import flip_bit

from distgpt.data import subword_pass, word_cache
from distgpt.data.corpus import in_subwords, learn_tokens, prepare, prepare_for_scoring
from distgpt.data.options import TextOptions

AWKWARD = "<EOS> e <BOS>\tcafé   ▁ 猫猫 😀 \ufffe 1999...\n\n    aaaaaaaaaaaaaaaaaaaaaaaaa\n"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def spelled(stream, vocabulary):
    """The stream's documents, as texts."""
    return [vocabulary.decode(map(ord, document)) for document in stream.documents(vocabulary)]


@pytest.mark.parametrize("alphabet", [0, 400])
@pytest.mark.parametrize(("lines", "threads"), [(False, 1), (False, 4), (True, 4)])
def test_each_document_gets_the_tokens_of_its_whole_text(
    sentences, tmp_path, cache, monkeypatch, lines, threads, alphabet
):
    rng, parts = random.Random(0), sentences.read_text(encoding="utf-8").splitlines(keepends=True)
    parts += [AWKWARD[rng.randrange(30) :] for _ in range(50)]
    parts += [chr(0x4E00 + number) for number in range(alphabet)]
    rng.shuffle(parts)
    (tmp_path / "text.txt").write_text("".join(parts).replace("\ufffe", "\ufffe" * lines), encoding="utf-8")
    monkeypatch.setattr(subword_pass, "usable_cores", lambda: threads)
    monkeypatch.setattr(subword_pass, "BLOCK", 100)
    monkeypatch.setattr(word_cache, "SLOT_BITS", 6)
    characters = prepare([tmp_path / "text.txt"], TextOptions(lines=lines), cache)
    vocabulary = learn_tokens(characters, 600).vocabulary
    corpus = in_subwords(characters, vocabulary)

    assert corpus.characters == characters and corpus.token_length > 1.5
    for ours, theirs in ((corpus.train, characters.train), (corpus.validation, characters.validation)):
        documents = spelled(theirs, characters.vocabulary)
        expected = [[vocabulary.bos, *vocabulary.encode(text), vocabulary.eos] for text in documents]
        assert ours.open().tolist() == [token for document in expected for token in document]
        assert spelled(ours, vocabulary) == documents
        assert vocabulary.characters_in(ours.open()) == theirs.length


def test_a_thread_that_finds_the_words_in_use_writes_the_same(sentences, cache, monkeypatch):
    characters = prepare([sentences], TextOptions(lines=True), cache)
    corpus, file = in_subwords(characters, learn_tokens(characters, 500).vocabulary), io.BytesIO()
    (taken := subword_pass.Lock()).acquire()
    monkeypatch.setattr(subword_pass, "Lock", lambda: taken)
    subword_pass.encode_stream(characters.train, characters.vocabulary, corpus.vocabulary, file)
    assert file.getvalue() == corpus.train.path.read_bytes()


def test_tokens_come_from_all_over_the_training_side_and_from_nowhere_else(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(subword_pass, "SAMPLE", 20_000)
    rng = random.Random(0)

    def text(word):
        return "".join(f"{word} {rng.randrange(10**6)} " for _ in range(5000))

    (tmp_path / "train.txt").write_text(text("first") + text("middle") + text("last"))
    (tmp_path / "held.txt").write_text(text("secret"))
    corpus = prepare([tmp_path / "train.txt"], TextOptions(), cache, [tmp_path / "held.txt"])
    tokens = learn_tokens(corpus, 400).vocabulary.tokens
    assert {" first", " middle", " last"} <= set(tokens) and " secret" not in tokens


def test_the_cache_is_reused_and_damage_is_repaired(sentences, cache, monkeypatch):
    def load():
        characters = prepare([sentences], TextOptions(), cache)
        return in_subwords(characters, learn_tokens(characters, 500).vocabulary)

    first = load()
    files = {path: path.read_bytes() for path in first.train.path.parent.iterdir()}
    for path, content in files.items():
        flip_bit(path, len(content) // 2)
        assert load() == first and path.read_bytes() == content
    monkeypatch.delattr(subword_pass, "learn_subwords")
    monkeypatch.delattr(subword_pass, "WordCache")
    assert load() == first == prepare([sentences], TextOptions(), cache, vocabulary=first.vocabulary)


def test_no_character_is_unknown_in_scoring(sentences, tmp_path, cache):
    vocabulary = learn_tokens(prepare([sentences], TextOptions(), cache), 500).vocabulary
    (tmp_path / "other.txt").write_text("猫😀\n", encoding="utf-8")
    stream, unknown = prepare_for_scoring([tmp_path / "other.txt"], TextOptions(), cache, vocabulary)
    assert (spelled(stream, vocabulary), unknown) == (["猫😀\n"], 0)


def test_memory_does_not_grow_with_the_text(sentences, tmp_path, cache, monkeypatch):
    for name, value in {"SAMPLE": 20_000, "BLOCK": 2000}.items():
        monkeypatch.setattr(subword_pass, name, value)
    monkeypatch.setattr(subword_pass, "usable_cores", lambda: 2)
    monkeypatch.setattr(word_cache, "SLOT_BITS", 12)
    letters = bytes(b" abcdefg"[byte % 8] for byte in range(256))
    (tmp_path / "text.txt").write_bytes(random.Random(0).randbytes(2_000_000).translate(letters))
    characters = prepare([tmp_path / "text.txt"], TextOptions(), cache)
    small = prepare([sentences], TextOptions(), cache)
    in_subwords(small, learn_tokens(small, 300).vocabulary)  # This loads the libraries.
    tracemalloc.start()
    try:
        corpus = in_subwords(characters, learn_tokens(characters, 400).vocabulary)
        assert tracemalloc.get_traced_memory()[1] < 1_500_000 < corpus.train.path.stat().st_size
    finally:
        tracemalloc.stop()
