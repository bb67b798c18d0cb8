"""The token cache: reused when it is right, and made again when it is not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distgpt.data import corpus as corpus_module
from distgpt.data.cache import UNUSED_SECONDS, VERSIONS_KEPT
from distgpt.data.corpus import prepare
from distgpt.data.options import TextOptions
from distgpt.errors import DistgptError, InputError

PREPARE = """
import sys
from pathlib import Path
from distgpt.data import corpus
{setup}
print(corpus.prepare([Path(sys.argv[1])], corpus.TextOptions(), Path(sys.argv[2])).fingerprint)
"""


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("".join(f"linha {index}\n" for index in range(5000)).encode())
    return path


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "not yet" / "cache"


def load(text, cache):
    return prepare([text], TextOptions(), cache)


def start(text, cache, setup=""):
    command = [sys.executable, "-c", PREPARE.format(setup=setup), text, cache]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=Path(__file__).parent.parent, stdin=pipe, stdout=pipe, stderr=pipe)


def test_unchanged_bytes_are_not_decoded_again(text, cache, monkeypatch):
    first = load(text, cache)
    text.touch()
    monkeypatch.delattr("distgpt.data.reading._decode")
    assert load(text, cache) == first
    assert prepare([text], TextOptions(), cache, vocabulary=first.vocabulary) == first


def test_an_edit_that_keeps_size_and_date_is_noticed(text, cache):
    first, before = load(text, cache), text.stat()
    text.write_bytes(text.read_bytes().replace(b"linha 7\n", b"linha 8\n"))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(text, cache).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:-10]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"5", b"6").replace(b"\5", b"\6")),
        lambda path: path.write_bytes(b"[]"),
    ],
    ids=["deleted", "truncated", "altered", "replaced"],
)
def test_damage_to_any_file_is_repaired(text, cache, damage):
    first = load(text, cache)
    files = {path: path.read_bytes() for path in first.train.path.parent.iterdir()}
    assert len(files) == 4
    for path in files:
        damage(path)
        assert load(text, cache) == first
        assert {path: path.read_bytes() for path in first.train.path.parent.iterdir()} == files


def test_a_stream_deleted_during_a_run_is_explained(text, cache):
    stream = load(text, cache).train
    stream.path.unlink()
    with pytest.raises(DistgptError, match="Cannot open the cached tokens"):
        stream.open()


def test_processes_that_start_together_agree(text, cache):
    processes = [start(text, cache) for _ in range(4)]
    printed = {process.communicate()[0].decode().strip() for process in processes}
    assert printed == {load(text, cache).fingerprint}


def test_the_next_start_cleans_up_after_a_killed_one(text, cache, tmp_path):
    process = start(text, cache, "corpus.write_streams = lambda *_: (print(flush=True), input())")
    process.stdout.readline()
    process.kill()
    process.communicate()
    assert list(cache.rglob(".writing*"))
    other = tmp_path / "other.txt"
    other.write_bytes(b"x" * 200)
    load(other, cache)
    assert not list(cache.rglob(".writing*"))
    assert load(text, cache).fingerprint == load(text, tmp_path / "fresh").fingerprint


def test_old_versions_go_and_nothing_else_does(text, cache, tmp_path):
    other = tmp_path / "other.txt"
    other.write_bytes(b"x" * 200)
    kept = load(other, cache).train.path.parent
    (cache / "mine").mkdir()
    os.utime(cache / "mine", (0, 0))
    for edit in range(8):
        text.write_bytes(b"y" * (200 + edit))
        assert load(text, cache).train.path.exists()
    assert kept.exists()
    assert len(list(cache.glob("*-*"))) == 1 + VERSIONS_KEPT
    long_ago = kept.stat().st_mtime - UNUSED_SECONDS - 60
    os.utime(kept, (long_ago, long_ago))
    load(text, cache)
    assert not kept.exists()
    assert (cache / "mine").exists()


def test_a_file_that_changes_between_the_passes_is_refused(text, cache, monkeypatch):
    original, write_streams = text.read_bytes(), corpus_module.write_streams

    def edit_and_write(*arguments):
        text.write_bytes(b"other text")
        return write_streams(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while"):
        patch.setattr(corpus_module, "write_streams", edit_and_write)
        load(text, cache)
    text.write_bytes(original)
    corpus = load(text, cache)
    assert corpus.train.length + corpus.validation.length == len(original) + 4


def test_an_unwritable_cache_names_the_variable(text):
    with pytest.raises(InputError, match="Set DISTGPT_CACHE"):
        load(text, text / "cache")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_full_disk_names_the_variable_and_leaves_no_temporary_file(text, cache):
    process = start(text, cache, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))")
    assert b"Set DISTGPT_CACHE" in process.communicate()[1]
    assert not list(cache.rglob(".writing*"))
