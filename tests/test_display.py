"""What reaches a terminal."""

import contextlib
import json
import os
import re

from processes import posix
from processes import stage as stage
from support import distgpt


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
