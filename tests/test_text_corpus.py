"""From files to streams: what is read, how it is split, and what is refused."""

import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import unicodedata
from collections import Counter

import pytest

from distgpt.data import holdout, matching, reading
from distgpt.data.corpus import prepare, prepare_for_scoring
from distgpt.data.options import TextOptions
from distgpt.data.vocabulary import Vocabulary
from distgpt.errors import InputError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes or permission bits")


def numbered(count, start=0):
    """Lines that are all different, of uneven length."""
    return "".join(f"{index} ação{' é' * (index % 9)}\n" for index in range(start, start + count))


def documents(stream, vocabulary):
    """The texts in a stream, which must be nothing but whole documents."""
    ids = stream.open().tolist()
    assert len(ids) == stream.length
    texts, start = [], 0
    while start < len(ids):
        end = ids.index(vocabulary.eos, start)
        assert ids[start] == vocabulary.bos
        assert vocabulary.bos not in ids[start + 1 : end]
        texts.append(vocabulary.decode(ids[start:end]))
        start = end + 1
    return texts


def sides(corpus):
    return documents(corpus.train, corpus.vocabulary), documents(corpus.validation, corpus.vocabulary)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def load(tmp_path):
    def load(*paths, validation=(), vocabulary=None, **options):
        return prepare(paths, TextOptions(**options), tmp_path / ".cache", validation, vocabulary)

    return load


# The split


def test_tail_is_the_last_tenth_of_each_file(write, load):
    corpus = load(write("a", "a" * 90 + "b" * 9), write("b", "c" * 22 + "dd\n"), holdout="tail")
    assert sides(corpus) == (["a" * 90, "c" * 22], ["b" * 9 + "\n", "dd\n"])


def test_tail_matches_the_published_split_of_tiny_shakespeare(write, load):
    assert load(write("a", "x" * 1_115_393 + "\n"), holdout="tail").validation.length == 111_540 + 2


def test_spread_takes_a_tenth_in_whole_lines_from_all_parts_of_each_file(write, load):
    texts = [numbered(6000), numbered(4000, start=6000)]
    training, held = sides(load(write("a", texts[0]), write("b", texts[1])))
    assert len("".join(held)) == pytest.approx(len("".join(texts)) / 10, abs=30)
    for text, kept, held_out in zip(texts, training, held, strict=True):
        chosen = set(held_out.splitlines(keepends=True))
        assert kept == "".join(line for line in text.splitlines(keepends=True) if line not in chosen)
        assert held_out == "".join(line for line in text.splitlines(keepends=True) if line in chosen)
    by_fifth = Counter(int(line.split()[0]) // 2000 for line in "".join(held).splitlines())
    assert all(150 < by_fifth[fifth] < 250 for fifth in range(5))


@pytest.mark.parametrize("length", [111, 300, 50_000])
def test_spread_cuts_a_single_line(write, load, length):
    [training], [held] = sides(load(write("a", "x" * (length - 1))))
    assert (len(training), len(held)) == (length - length // 10, length // 10)


def test_spread_holds_out_some_of_many_tiny_files(write, load, tmp_path):
    for index in range(1000):
        write(f"tiny/{index:04}", f"n{index:04}")
    training, held = sides(load(tmp_path / "tiny"))
    assert 80 < len(held) < 120
    assert sorted(training + held) == [f"n{index:04}\n" for index in range(1000)]


@pytest.mark.parametrize("lines", [False, True])
def test_the_held_out_text_is_capped(write, load, monkeypatch, lines):
    monkeypatch.setattr(holdout, "HELD_OUT_CAP", 5000)
    assert 4000 < load(write("a", numbered(20_000)), lines=lines).validation.length < 6000


def test_lines_are_documents_and_duplicates_stay_on_one_side(write, load):
    text = numbered(2000)
    corpus = load(write("a", text + "\n \t\n" + text), lines=True)
    training, held = sides(corpus)
    assert sorted(training + held) == sorted(text.splitlines() * 2)
    assert set(training).isdisjoint(held)
    assert 300 < len(held) < 500
    assert {"\n", "\t"}.isdisjoint(corpus.vocabulary.tokens)


def test_two_different_lines_give_both_sides(write, load):
    for index in range(40):
        lines = [f"{index} {letter * 100}" for letter in "ab"]
        training, held = sides(load(write("a", "\n".join(lines)), lines=True))
        assert len(training) == len(held) == 1


def test_copies_of_one_line_do_not_swamp_the_validation(write, load, monkeypatch):
    monkeypatch.setattr(holdout, "HELD_OUT_CAP", 100)
    training, held = sides(load(write("a", "sim\nnão\n" * 1000), lines=True))
    assert (len(training), len(held)) == (1000, 50)
    assert set(training).isdisjoint(held)


@pytest.mark.parametrize("options", [{}, {"holdout": "tail"}, {"lines": True}])
def test_random_files_lose_nothing_whatever_the_chunk_size(write, load, monkeypatch, options):
    generator = random.Random(1)
    for case in range(25):
        weights = [20, 5, 1, generator.choice([0, 0.02, 1, 10])]
        sizes = [generator.choice([0, 3, 200, 5000]) for _ in range(generator.randint(0, 3))]
        texts = ["a" + "".join(generator.choices("aé🙂\n", weights, k=size)) + "\n" for size in sizes]
        texts.append("b" * 100 + "\n" + "c" * 100 + "\n")
        fingerprints = set()
        for chunk in (generator.randint(3, 300), 1 << 16):
            monkeypatch.setattr(reading, "CHUNK_BYTES", chunk)
            paths = [write(f"{case}/{chunk}/{index}", text) for index, text in enumerate(texts)]
            corpus = load(*paths, **options)
            fingerprints.add(corpus.fingerprint)
        training, held = sides(corpus)
        whole = "".join(texts).replace("\n", "") if "lines" in options else "".join(texts)
        assert len(fingerprints) == 1
        assert training and held and all(training + held)
        assert Counter("".join(training + held)) == Counter(whole)


def test_validation_files_replace_the_split(write, load):
    corpus = load(write("a", numbered(20)), validation=[write("b", "Z")])
    assert sides(corpus) == ([numbered(20)], ["Z\n"])


def test_text_on_both_sides_is_not_trained_on(write, load, tmp_path):
    kept, both = write("in/a", numbered(20)), write("in/b", "held out\n")
    copy = write("in/c", "\ufeffheld out\r\n")
    corpus = load(tmp_path / "in", validation=[both])
    assert sides(corpus) == ([numbered(20)], ["held out\n"])
    assert corpus.read == (kept, both)
    assert [path for path, reason in corpus.skipped if "--val-data" in reason] == [both, copy]
    with pytest.raises(InputError, match="also in --val-data"):
        load(kept, validation=[kept])


# Tokens


@pytest.mark.parametrize("lines", [False, True])
def test_the_way_a_file_was_saved_makes_no_difference(write, load, lines):
    text = numbered(300)
    plain = load(write("plain", text), lines=lines)
    variants = [
        (text.encode("utf-8-sig"), "utf-8"),
        (text.encode("utf-8-sig"), "latin-1"),
        (text.encode("utf-16"), "utf8"),
        (("\ufeff" + text).encode("utf-16-be"), "utf-8"),
        (text.encode("utf-16-le"), "utf-16"),
        (text.replace("\n", "\r\n"), "utf-8"),
        (text.replace("\n", "\r"), "UTF8"),
        (unicodedata.normalize("NFD", text), "utf_8"),
        (text[:-1], "utf-8-sig"),
        *((text.encode("latin-1"), name) for name in ("latin-1", "latin1", "cp1252", "ISO-8859-1")),
        (text.encode("cp850"), "cp850"),
    ]
    for index, (content, encoding) in enumerate(variants):
        corpus = load(write(str(index), content), lines=lines, encoding=encoding)
        assert corpus.fingerprint == plain.fingerprint
        assert corpus.train.open() == plain.train.open()


def test_the_fingerprint_follows_text_split_and_vocabulary(write, load):
    path = write("a", numbered(100))
    corpora = [
        load(path),
        load(path, holdout="tail"),
        load(path, lines=True),
        load(path, vocabulary=Vocabulary.of("z")),
        load(write("b", numbered(100).replace("99", "98"))),
    ]
    assert len({corpus.fingerprint for corpus in corpora}) == len(corpora)
    assert load(path, vocabulary=corpora[0].vocabulary) == corpora[0]


def test_clean_is_applied(write, load):
    assert load(write("a", "“Oi”  !!!\n" * 20), clean=True).fingerprint == (
        load(write("b", '"Oi"!!\n' * 20)).fingerprint
    )


def test_sixty_thousand_characters_and_a_literal_marker(write, load):
    text = "<EOS>🙂" + "".join(chr(0xF0000 + index) for index in range(60_000)) + "\n"
    [training], [held] = sides(load(write("a", text), holdout="tail"))
    assert training + held == text


def test_a_given_vocabulary_keeps_its_ids(write, load):
    corpus = load(write("a", "cab" * 50), vocabulary=Vocabulary(("<EOS>", "c", "\r", "<BOS>")))
    assert corpus.vocabulary.tokens == ("<EOS>", "c", "\r", "<BOS>", "\n", "a", "b")
    assert corpus.train.open()[:4].tolist() == [3, 1, 5, 6]


def test_a_corpus_can_be_sent_to_a_worker(write, load):
    corpus = load(write("a", numbered(20)))
    assert pickle.loads(pickle.dumps(corpus)) == corpus
    assert (corpus.train.open().format, corpus.train.open().readonly) == ("H", True)


@pytest.mark.parametrize(
    ("lines", "expected", "unknown"), [(False, ["ab\n\nb\n", "a\n"], 3), (True, ["ab", "b", "a"], 3)]
)
def test_scoring_takes_whole_files_and_counts_unknown_characters(write, tmp_path, lines, expected, unknown):
    vocabulary = Vocabulary.of("ab\n")
    paths = [write("1", "a?b\n\n🙂b"), write("2", "a?")]
    for _ in ("made", "cached"):
        stream, count = prepare_for_scoring(paths, TextOptions(lines=lines), tmp_path / "cache", vocabulary)
        assert (documents(stream, vocabulary), count) == (expected, unknown)
    with pytest.raises(InputError, match="Nothing to score"):
        prepare_for_scoring([write("3", "???")], TextOptions(lines=lines), tmp_path / "cache", vocabulary)


@pytest.mark.parametrize(
    ("unit", "options"),
    [("abcd ", {}), (" ", {"clean": True}), ("abcdefghi" * 9 + "\n", {"lines": True})],
    ids=["one line", "one run of spaces", "lines"],
)
def test_memory_does_not_grow_with_the_text(write, load, unit, options, monkeypatch):
    monkeypatch.setattr(matching, "MAX_INDEXED", 2000)  # The index grows only up to this limit.
    path = write("a", numbered(20) + unit * (6_000_000 // len(unit)))
    tracemalloc.start()
    try:
        load(path, **options)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_no_numerical_library_is_imported():
    code = "import sys, distgpt.data.corpus; assert not {'numpy', 'scipy', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=os.path.dirname(os.path.dirname(__file__)))


# Folders


def test_a_folder_is_read_in_order_and_says_what_it_skipped(write, load, tmp_path):
    read = [write(f"in/{name}", numbered(9).encode("utf-16")) for name in ("B", "a/report.html", "a/z", "c")]
    skipped = {
        write("in/.notes", "x"): "hidden",
        write("in/.git/config", "x").parent: "hidden",
        write("in/image.png", b"\x89PNG" + b"\xff" * 100_000 + b"\0"): "binary",
        write("in/late", "X" * 100_000 + "\0"): "binary",
        write("in/blank", " \n"): "empty",
        write("in/new run/train.log", "x").parent: "distgpt's own",
        write("in/run/best.safetensors", "x").parent: "distgpt's own",
    }
    write("in/run/metrics.jsonl", "x")
    for _ in ("made", "cached"):
        corpus = load(tmp_path / "in")
        assert list(corpus.read) == read
        assert dict(corpus.skipped) == skipped
        assert "X" not in corpus.vocabulary.tokens


def test_the_files_of_a_checkout_are_skipped_unless_named(write, load, tmp_path):
    write("launch.py", "")
    write("distgpt/__init__.py", "")
    own = [
        write(name, numbered(20)) for name in ("data/README.md", "data/frases.txt", "checkpoints/README.md")
    ]
    mine = [write(name, numbered(20)) for name in ("data/mine/README.md", "data/mine/frases.txt")]
    corpus = load(tmp_path / "data", tmp_path / "checkpoints")
    assert (list(corpus.read), [path for path, _ in corpus.skipped]) == (mine, own)
    assert load(own[1]).read == (own[1],)


@posix_only
def test_links_and_pipes(write, load, tmp_path):
    text, folder = write("in/a", numbered(20)), tmp_path / "in"
    for name, target in {"again": text, "up": folder, "gone": "nowhere", "self": "self"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    corpus = load(folder)
    assert corpus.read == (text,)
    assert {path.name: reason for path, reason in corpus.skipped} == {
        "again": "already read",
        "up": "already read",
        "gone": "broken link",
        "self": "broken link",
        "pipe": "not a regular file",
    }
    with pytest.raises(InputError, match="is a pipe"):
        load(folder / "pipe")
    with pytest.raises(InputError, match=r"Cannot read .*self"):
        load(folder / "self")


# Refusals


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, r"at least 100 characters, and found none.\n  skipped .*a \(empty\)"),
        (" \n" * 200, {}, "found none"),
        ("x" * 98, {}, "at least 100 characters, and found 99"),
        ("x" * 105, {}, "at least 100 characters, and 96 are left"),
        ("short\n" + "a long line " * 20, {"lines": True}, "and 6 are left"),
        (b"\x89PNG\0", {}, "a is binary"),
        (numbered(20).encode("utf-16-le"), {}, "--encoding utf-16le"),
        ("same\n" * 100, {"lines": True}, "two different lines"),
        ("x" * 1_000_001, {"lines": True}, "a line of over 1,000,000 characters"),
        ("x", {"encoding": "klingon"}, "'klingon' is not a known encoding"),
        ("x", {"encoding": "zip"}, "not a known encoding"),
        ("x", {"encoding": "utf-32"}, "not supported. Convert"),
        ("x", {"holdout": "head"}, "spread or tail"),
    ],
    ids=range(13),
)
def test_unusable_input_is_explained(write, load, content, options, message):
    with pytest.raises(InputError, match=message):
        load(write("a", content), **options)


def test_missing_text_is_explained(write, load, tmp_path):
    with pytest.raises(InputError, match="nothing does not exist"):
        load(tmp_path / "nothing")
    with pytest.raises(InputError, match="--val-data needs some text"):
        load(write("a", numbered(20)), validation=[write("b", "")])


@posix_only
def test_an_unreadable_file_is_named(write, load):
    path = write("a", numbered(20))
    path.chmod(0)
    if os.access(path, os.R_OK):
        pytest.skip("this user can read anything")
    with pytest.raises(InputError, match=r"Cannot read .*Permission denied"):
        load(path)


def test_undecodable_files_come_in_one_message_with_the_cure(write, load):
    first, second = write("a", b"line\n" * 20_000 + b"caf\xe9\n"), write("b", b"\n\na\xe7\xe3o")
    with pytest.raises(InputError) as error:
        load(first, second)
    assert f"{first}, line 20,001: byte 0xE9 in column 4\n  {second}, line 3: byte 0xE7" in str(error.value)
    assert "--encoding" in str(error.value)
    with pytest.raises(InputError, match="Convert") as error:
        load(first, write("c", "ação"))
    assert "--encoding" not in str(error.value)


def test_a_stray_byte_in_utf8_gets_a_cure_that_keeps_the_accents(write, load):
    with pytest.raises(InputError) as error:
        load(write("a", numbered(50).encode() + "até ".encode() + b"\x92s\n"))
    assert "line 51: byte 0x92 in column 5" in str(error.value)
    assert "iconv -c" in str(error.value) and "latin-1" not in str(error.value)


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "cp1250"])
def test_a_windows_code_page_takes_every_byte(write, load, encoding):
    corpus = load(write("a", bytes(range(1, 256))), encoding=encoding)
    assert {"\x81", "\x90", "€"} <= set(corpus.vocabulary.tokens)


def test_a_jobs_output_in_the_folder_is_not_text(write, load, tmp_path):
    text = write("in/a.out", numbered(20))
    logs = [write(f"in/{name}", "step 1\n") for name in ("books-77.out", "nohup.out", "slurm-77_3.out")]
    corpus = load(tmp_path / "in")
    assert (corpus.read, [path for path, _ in corpus.skipped]) == ((text,), logs)
    assert load(text, logs[1]).read == (text, logs[1])
