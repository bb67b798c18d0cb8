"""`sample` as it writes: pipes, --stop and --interactive."""

import json
import os
import random
import signal
import subprocess
from contextlib import contextmanager

import pytest
from processes import posix
from support import LAUNCH, as_json, distgpt
from trained_runs import CONTROLS

import distgpt as api
from distgpt.inference.stopping import StopFilter

pytest_plugins = ["trained_runs"]

ENDLESS = ["--length", 10**8, "--temperature", 0]  # A greedy passage never reaches <EOS>.


@contextmanager
def sampling(*words, **streams):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    with subprocess.Popen([*LAUNCH, "sample", *map(str, words)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def before_first(text, stops):
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


@pytest.mark.parametrize("count", [1, 100])
def test_text_arrives_before_the_sample_ends_and_a_closed_pipe_is_no_error(stream_run, count):
    with sampling(stream_run, *ENDLESS, "--count", count) as process:
        assert len(process.stdout.read(20)) == 20
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize(("name", "between"), [("lines_run", "\n"), ("stream_run", f"\n{'-' * 40}\n")])
@pytest.mark.parametrize("stop", [[], ["--stop", "a ", "--stop", "eu"]])
def test_what_is_streamed_is_what_json_holds(name, between, stop, request):
    words = ["sample", request.getfixturevalue(name), "--seed", 1, "--count", 70, "--length", 40, *stop]
    words += ["--prompt", "O ", "--novelty"]
    assert distgpt(*words).stdout == between.join(as_json(*words)["samples"]) + "\n"


def test_the_filter_cuts_before_the_first_stop_however_they_overlap():
    rng = random.Random(0)
    for _ in range(3000):
        text, *stops = ("".join(rng.choices("ab", k=rng.randint(1, most))) for most in (12, 5, 4))
        cut, written = StopFilter(tuple(stops)), ""
        for character in text:
            written += "" if cut.has_stopped else cut.feed(character)
        assert written + cut.flush() == before_first(text, stops)


def test_stop_ends_each_sample_and_ignores_the_prompt(stream_run):
    model, stops, how = api.load(stream_run), ["a ", "."], {"seed": 2, "length": 80}
    whole = [text[4:] for text in model.sample("Na. ", count=40, **how)]
    expected = ["Na. " + before_first(text, stops) for text in whole]
    assert model.sample("Na. ", count=40, stop=stops, **how) == expected
    assert "".join(model.stream("Na. ", stop=".", **how)) == before_first(whole[0], ["."])


@pytest.mark.parametrize("newline", ["\n", "\\n"])
def test_a_stop_ends_the_work_and_may_be_a_newline(markup_run, newline):
    (text,) = as_json("sample", markup_run, *ENDLESS, "--stop", newline)["samples"]
    assert CONTROLS in text and "\n" not in text


def test_an_empty_stop_is_refused(stream_run):
    assert "--stop must be" in distgpt("sample", stream_run, "--stop", "", status=2).stderr


def test_interactive_continues_each_line_and_survives_a_bad_one(lines_run):
    model, words = api.load(lines_run), ["sample", lines_run, "--interactive", "--seed", 1, "--prompt", "O"]
    expected = [model.sample(prompt, count=1, seed=1)[0] for prompt in ("O gato", "O", "O irmão")]
    done = distgpt(*words, input=" gato\n猫\n\n irmão")
    assert done.stdout.splitlines() == expected and "U+732B" in done.stderr
    lines = distgpt(*words, "--json", input=" gato\n\n").stdout.splitlines()
    assert [json.loads(line)["samples"][0] for line in lines] == expected[:2]


@posix
def test_ctrl_c_ends_a_sample_and_ctrl_d_the_program(stream_run):
    keyboard, terminal = os.openpty()
    with sampling(stream_run, "--interactive", *ENDLESS, stdin=terminal) as process:
        os.close(terminal)
        assert b"Ctrl-D" in process.stderr.readline()
        for _ in range(2):
            assert process.stderr.read(2) == b"> "
            os.write(keyboard, b"OOOO\n")
            while b"OOOO" not in process.stdout.read1():
                assert process.poll() is None
            process.send_signal(signal.SIGINT)
        assert process.stderr.read(2) == b"> "
        os.write(keyboard, b"\x04")
        assert process.wait(60) == 0 and process.stderr.read() == b"\n"
    os.close(keyboard)


@posix
def test_ctrl_c_ends_a_plain_sample_with_its_line(stream_run):
    with sampling(stream_run, *ENDLESS, "--count", 100) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
        assert (process.returncode, errors) == (130, b"Interrupted.\n") and out.endswith(b"\n")
