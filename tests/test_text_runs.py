"""Records and pipes through the command line, and old runs, which read every file as plain text."""

import gzip
import io
import shutil
import sys
from pathlib import Path

import pytest
from support import TINY, as_json, distgpt, weights_of
from test_text_records import TEXTS, as_csv, as_jsonl, in_every_format

from distgpt.data.corpus import prepare
from distgpt.data.documents import texts_to_score
from distgpt.data.options import TextOptions
from distgpt.data.pipe import PIPED, discard_saved_pipe
from distgpt.runs.folder import find_checkpoint
from distgpt.runs.text import options_for_other_text

QUICK = [*TINY, "--workers", 1, "--steps", 4]


def test_a_piped_run_equals_a_file_and_resumes_after_moving(tmp_path):
    (table := tmp_path / "a.csv").write_bytes(as_csv(TEXTS).encode())
    distgpt("--data", table, "--run", tmp_path / "file", *QUICK)
    distgpt("--data", "-", *QUICK, input=as_jsonl(TEXTS), cwd=tmp_path)
    run = (tmp_path / "checkpoints" / "stdin").rename(tmp_path / "moved")
    assert weights_of(run) == weights_of(tmp_path / "file")
    assert as_json("eval", run, "--data", "-", input=as_csv(TEXTS)) == as_json("eval", run, "--data", table)

    other = distgpt("--resume", run, "--steps", 8, "--data", "-", input=as_jsonl(TEXTS[1:]), status=2)
    assert "has changed" in other.stderr
    distgpt("--resume", run, "--steps", 8, "--run", tmp_path / "branch", input="")
    assert (tmp_path / "branch" / PIPED).read_bytes() == (run / PIPED).read_bytes()


def test_a_field_that_fits_no_file_is_an_error(tmp_path):
    (tmp_path / "README").write_text("Read me. " * 50)
    (tmp_path / "a.jsonl").write_text(as_jsonl(TEXTS))
    done = distgpt("--data", tmp_path, "--field", "txet", "--run", tmp_path / "run", *QUICK, status=2)
    assert "no field is named txet" in " ".join(done.stderr.split())


@pytest.fixture
def pipe(monkeypatch):
    def pipe(content):
        content = content if isinstance(content, bytes) else content.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return [Path("-")]

    yield pipe
    discard_saved_pipe()


def test_the_format_of_a_pipe_is_found_from_its_start(pipe):
    for name, content in in_every_format(TEXTS).items():
        assert list(texts_to_score(pipe(content), TextOptions(), print)) == TEXTS, name
    for line in ("[12:00] started", "{braces}", "Some plain, text, with commas", '"Quoted," she said'):
        assert list(texts_to_score(pipe(f"{line}\n" * 3), TextOptions(), print)) == [line] * 3


def test_an_old_run_reads_every_file_as_plain_text(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format-2" / "run", tmp_path / "run")
    description = find_checkpoint(run, "last", print).description
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jsonl").write_text(as_jsonl(TEXTS))
    (folder / "b.txt").write_text("a\n<|endoftext|>\n")
    (folder / "c.txt.gz").write_bytes(gzip.compress(b"hidden\n"))

    options = options_for_other_text(description, [folder], field=None)
    lines = [*as_jsonl(TEXTS).splitlines(), "a", "<|endoftext|>"]
    assert list(texts_to_score([folder], options, print)) == lines
    assert prepare([folder], options, tmp_path / "cache").skipped == ((folder / "c.txt.gz", "binary"),)
    options = options_for_other_text(description, [folder], raw=False)
    assert list(texts_to_score([folder], options, print))[: len(TEXTS)] == TEXTS
