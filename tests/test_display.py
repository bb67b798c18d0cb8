"""What reaches a terminal."""

import contextlib
import json
import os
import re
import shlex
import shutil

import pytest
from processes import posix
from processes import stage as stage
from support import TINY, as_json, distgpt

from distgpt.cli.wrapping import width_of, wrap_note, wrap_sample
from distgpt.runs.journal import step_line


def in_terminal(stage, monkeypatch, kind):
    monkeypatch.setenv("TERM", kind)
    monkeypatch.setenv("COLUMNS", "100")
    ours, theirs = os.openpty()
    stage.launch(stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            shown += more
    stage.end()
    return shown.decode()


@posix
def test_a_terminal_gets_a_bar_and_keeps_only_validations(stage, monkeypatch):
    shown = in_terminal(stage, monkeypatch, "xterm")
    assert re.search(r"step 1/40 \| loss \d\.\d+ \| [\d,]+ tokens/s \| \w+ left", shown)
    assert re.findall(r"step (\d+)/40 \| loss \S+ \| lr", shown) == ["10", "20", "30", "40"]
    assert shown.index("\x1b[?25l") < shown.index("\x1b[?25h") < shown.index("step 10/40")  # the cursor


@posix
def test_a_dumb_terminal_gets_plain_lines(stage, monkeypatch):
    shown = in_terminal(stage, monkeypatch, "dumb")
    assert "\x1b" not in shown and shown.count(" | lr ") == 40


@posix
def test_control_characters_never_arrive_raw(stage):
    hostile = "\x1b\x07\x9b\u202e\x08"
    text = stage.folder / f"{hostile}.txt"
    text.write_text(f"a{hostile}" * 99, encoding="utf-8")
    run = stage.folder / hostile
    trained = distgpt("--data", text, "--run", run, *stage.new[4:], "--samples", 1)
    sampled = distgpt("sample", run, "--prompt", hostile, "--length", 1, "--json")
    shown = [trained.stdout, trained.stderr, sampled.stdout, distgpt("status", run).stdout]
    assert not set(hostile) & set("".join(shown))
    assert "\\x1b" in trained.stdout and "\x1b" not in (run / "train.log").read_text(encoding="utf-8")
    assert json.loads(sampled.stdout)["samples"][0].startswith(hostile)


@pytest.mark.parametrize("words", [[], ["--lines"], ["--dry-run"]])
def test_a_runs_output_fits_80_columns(sentences, tmp_path, monkeypatch, words):
    monkeypatch.delenv("COLUMNS")
    shutil.copy(sentences, tmp_path)
    done = distgpt("--data", sentences.name, "--steps", 3, "--workers", 1, *words, cwd=tmp_path)
    lines = (done.stderr + done.stdout).splitlines()
    assert max(width_of(line) for line in lines if not re.search(r"[/\\]\D", line)) <= 80  # all but paths
    assert any(line.startswith("Because: ") for line in lines)


@posix
def test_wrapped_options_and_commands_can_be_pasted(sentences, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    run = tmp_path / "a run with spaces in its name"
    done = distgpt("--data", sentences, *TINY, "--steps", 3, "--workers", 1, "--run", run)
    chosen = done.stderr[done.stderr.index("Chosen:") : done.stderr.index("Because:")]
    assert chosen.count("\n") > 1
    assert chosen.replace("\\\n", "").split() == as_json("status", run)["choice"][0].split()
    assert str(run) in done.stderr and shlex.split(done.stdout.splitlines()[-1])[-2:] == ["sample", str(run)]


def test_notes_break_between_sentences_and_before_a_command(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert (
        wrap_note("A first sentence. Then a second, longer one.")
        == "A first sentence.\n  Then a second, longer one."
    )
    assert (
        wrap_note("To resume: distgpt --resume checkpoints/x")
        == "To resume:\n  distgpt --resume checkpoints/x"
    )
    assert (
        wrap_note("Model:   " + "word " * 7 + "end")
        == "Model:   word word word word word word\n         word end"
    )


@pytest.mark.parametrize("text", ["猫" * 200, "word " * 90, "x" * 300, " " * 200 + "a\tb", "a\n\nb"])
def test_a_wrapped_sample_fits_and_keeps_its_characters(text, monkeypatch):
    monkeypatch.delenv("COLUMNS")
    wrapped = wrap_sample(text)
    assert max(map(width_of, wrapped.splitlines())) <= 80 and "".join(wrapped.split()) == "".join(
        text.split()
    )


@pytest.mark.parametrize("more", [{}, {"val_loss": 1.5}, {"network": 1.0}, {"val_loss": 1.5, "network": 1.0}])
def test_the_longest_step_line_fits_and_keeps_its_losses(more):
    record = {
        "step": 10**7,
        "loss": 10.5,
        "lr": 0.001,
        "grad_norm": 123.0,
        "tokens": 10**7,
        "seconds": 1,
    } | more
    line = step_line(record, 10**7, 80)
    assert len(line) <= 80 and "loss 10.5" in line and ("val 1.5" in line) == ("val_loss" in more)
