"""Runs whose settings were chosen for the user, and dry runs."""

import multiprocessing
import os
import shlex

import pytest
from support import TINY, Notes, as_json, distgpt, metrics_of, weights_of

import distgpt as api
from distgpt.data.portuguese import write_corpus
from distgpt.system import linux


def line_of(output, label):
    (line,) = (line for line in output.splitlines() if line.startswith(label))
    return line


@pytest.fixture
def essay(tmp_path):
    write_corpus(tmp_path / "essay.txt", 100)
    return tmp_path / "essay.txt"


def test_a_night_on_an_essay_ends_early_says_so_and_can_be_repeated(essay, tmp_path):
    done = distgpt("--data", essay, "--time", "8h", "--workers", 2, "--run", tmp_path / "night")
    told = [line_of(done.stderr, label) for label in ("Chosen:", "Because:")]
    assert "finish early" in told[1] and "more time cannot help" in done.stderr
    status = as_json("status", tmp_path / "night")
    assert (status["state"], status["choice"]) == ("finished", told)
    assert told[0] in (tmp_path / "night" / "train.log").read_text(encoding="utf-8")
    assert metrics_of(tmp_path / "night")[-1]["lr"] == pytest.approx(status["settings"]["lr_min"])

    # Steps were ahead of the clock all along, so the options that it printed give the same weights.
    distgpt("--data", essay, *shlex.split(told[0])[1:], "--workers", 2, "--run", tmp_path / "again")
    assert weights_of(tmp_path / "again") == weights_of(tmp_path / "night")


def test_a_dry_run_tells_what_training_then_does_and_makes_no_run(essay, tmp_path):
    words = ["--data", essay, "--run", tmp_path / "run"]
    dry = distgpt(*words, "--dry-run").stdout
    assert "Expect:  about" in dry
    assert not (tmp_path / "run").exists()
    real = distgpt(*words).stderr
    assert all(line in real for line in dry.splitlines()[:-1]) and "Chosen:" in dry
    assert "already holds" in distgpt(*words, "--dry-run", status=2).stderr


def test_a_dry_resume_leaves_the_folder_alone(sentences, tmp_path):
    run = tmp_path / "run"
    distgpt("--data", sentences, *TINY, "--steps", 5, "--run", run)

    def files():
        return {entry.name: entry.stat().st_mtime_ns for entry in os.scandir(run)}

    before = files()
    assert api.dry_run(resume=run).seconds == 0
    longer = api.dry_run(resume=run, steps=10**6)
    assert longer.settings.steps == 10**6 and longer.seconds > 0
    assert "about 7h59m" in str(api.dry_run(resume=run, time=8 * 3600 - 30, steps=10**12))
    assert files() == before


def test_the_slow_engine_gets_a_smaller_model(tmp_path):
    write_corpus(tmp_path / "text.txt", 5000)
    slow, fast = (api.dry_run(tmp_path / "text.txt", time=30, engine=e) for e in ("python", "compiled"))
    assert slow.settings.width < fast.settings.width
    assert fast.seconds <= slow.seconds == 30


def test_short_lines_get_a_short_context_and_a_sampler_a_fixed_one(tmp_path):
    (tmp_path / "numbers.txt").write_text("\n".join(map(str, range(100_000))))
    lines, stream = (api.dry_run(tmp_path / "numbers.txt", lines=lines).settings for lines in (True, False))
    assert stream.context > lines.context == 64
    assert stream.first_context == 32
    assert lines.step_tokens == stream.step_tokens
    assert api.dry_run(tmp_path / "numbers.txt", sampler=lambda *_: 0).settings.first_context == 0


def test_a_growing_context_trains_as_a_larger_batch_of_shorter_windows(sentences, tmp_path):
    words = ["--data", sentences, "--layers", 1, "--width", 16, "--steps", 40, "--log-every", 1]
    words += ["--samples", 0, "--windows", "random"]
    distgpt(*words, "--context", 64, "--batch", 4, "--first-context", 16, "--run", tmp_path / "grown")
    distgpt(*words, "--context", 16, "--batch", 16, "--run", tmp_path / "short")
    grown, short = ([record["loss"] for record in metrics_of(tmp_path / name)] for name in ("grown", "short"))
    assert grown[:9] == pytest.approx(short[:9], rel=1e-4)
    assert grown[9] != pytest.approx(short[9], rel=1e-4)


def test_workers_that_a_step_cannot_use_are_not_started(essay, tmp_path):
    started = []
    api.train(
        essay,
        workers=64,
        steps=1,
        batch=2,
        preset="tiny",
        run=tmp_path / "run",
        callback=lambda _: started.append(len(multiprocessing.active_children())),
    )
    assert started == [2]
    assert "Workers: only 2 of 64 are used" in (tmp_path / "run" / "train.log").read_text(encoding="utf-8")


def test_without_time_a_model_is_chosen_that_fits_the_free_memory(tmp_path, monkeypatch):
    write_corpus(tmp_path / "text.txt", 5000)
    usual = api.dry_run(tmp_path / "text.txt", workers=2).settings
    monkeypatch.setattr(linux, "memory_left", lambda: 137_000_000)
    cramped = api.dry_run(tmp_path / "text.txt", workers=2)
    assert cramped.settings.width < usual.width and "free memory" in str(cramped)


def test_more_time_does_not_lift_the_limit_that_the_text_sets(essay, tmp_path):
    def interrupt(record):
        raise KeyError

    with pytest.raises(KeyError):
        api.train(essay, time="8h", run=tmp_path / "run", callback=interrupt)
    steps = as_json("status", tmp_path / "run")["settings"]["steps"]
    assert api.dry_run(resume=tmp_path / "run", time="9h").settings.steps == steps > 1
    assert api.dry_run(essay, init_from=tmp_path / "run", time="8h").seconds < 600


@pytest.mark.usefixtures("steady")
def test_a_resume_with_far_more_time_names_the_new_run_that_would_do_better(tmp_path):
    write_corpus(text := tmp_path / "my text.txt", 20_000)
    options = {"tokens": "chars", "holdout": "tail", "workers": 1}
    run = api.train(text, **options, time=0.5, lr=0.01, run=tmp_path / "run")

    def advice(run, time):
        notes = Notes()
        api.dry_run(resume=run.path, time=time, listener=notes)
        return [line for line in notes.lines if "too small" in line or "A new run" in line]

    cause, cure = advice(run, "8h")
    assert "too small to make good use of 8h00m" in cause
    words = shlex.split(cure[cure.index("--data") :], posix=os.name != "nt")
    assert [word.strip('"') for word in words] == [
        "--data", str(text), "--holdout", "tail", "--tokens", "chars", "--workers", "1", "--time", "8h00m"
    ]  # fmt: skip
    assert api.dry_run(text, **options, time="8h00m").settings.width > 2 * run.description.settings.width
    assert not advice(run, 1.9)
    assert not advice(api.train(text, **options, time=0.5, preset="tiny", run=tmp_path / "own"), "8h")
