"""Which folder a launch uses, what a resume may change, --time and --patience."""

import itertools
import os
import shlex
import shutil
import signal

import pytest
from processes import STEPS, outcome, posix, saved_steps, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import distgpt, metrics_of

from distgpt.cluster import agreement
from distgpt.data.portuguese import write_corpus
from distgpt.errors import InputError, StoppedError
from distgpt.runs import text as run_text
from distgpt.runs.folder import RunFolder
from distgpt.runs.text import same_corpus
from distgpt.startup import resume
from distgpt.startup.session import run_training
from distgpt.training.listener import Listener
from distgpt.training.watchdog import Clock

SHAPE = {"layers": 1, "heads": 2, "width": 16, "context": 16, "batch": 4, "workers": 1, "log_every": 1}


class Heard(Listener):
    def __init__(self, stop_at):
        self.stop_at, self.text = stop_at, ""

    def note(self, text):
        self.text += text + "\n"

    def stepped(self, progress, loss):
        if progress.step == self.stop_at:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def train(tmp_path, monkeypatch, sentences):
    """Trains in a home of its own, and returns what was said."""
    for module in (resume, run_text):
        monkeypatch.setattr(module, "home", lambda: tmp_path)
    monkeypatch.chdir(tmp_path)

    def train(run=None, resume=False, stop_at=None, **options):
        heard = Heard(stop_at)
        options = ({} if resume and resume is not True else {"data": sentences, **SHAPE}) | options
        try:
            run_training(options, run, resume, listener=heard)
        except StoppedError:
            assert stop_at
        return heard.text

    return train


def test_metrics_and_the_files_of_a_finished_run(undisturbed):
    records = metrics_of(undisturbed())
    assert [record["step"] for record in records] == list(range(1, STEPS + 1))
    assert [record["step"] for record in records if "val_loss" in record] == [10, 20, 30, 40]
    assert set(records[0]) == {"step", "loss", "lr", "grad_norm", "tokens", "seconds"}
    assert all(record["tokens"] == record["step"] * 4 * 16 for record in records)
    assert saved_steps(undisturbed()) == [40] and not list(undisturbed().glob(".*"))


def test_default_folders_are_numbered_and_a_bare_resume_picks_by_options(train, tmp_path):
    first, second, third = (tmp_path / "checkpoints" / f"sentences{end}" for end in ("", "-2", "-3"))
    assert "no run to resume" in train(resume=True, seed=1, steps=9, stop_at=2)
    assert "--resume" in train(seed=2, steps=9, stop_at=3)
    train(seed=2, steps=9, stop_at=4)
    assert [status(run)["step"] for run in (first, second, third)] == [2, 3, 4]

    (first / "report.html").touch()  # That does not make it newer.
    assert "Resuming from step 4" in train(resume=True)
    assert "Resuming from step 2" in train(resume=True, seed=1)
    with pytest.raises(InputError, match="cannot go on with --seed 3"):
        train(resume=True, seed=3)

    for path in first.parent.glob("*/*.safetensors"):
        path.write_bytes(b"ruined")
    with pytest.raises(InputError, match="no good checkpoint"):
        train(resume=True)


def test_one_line_serves_a_batch_script_and_a_run_is_never_overwritten(stage):
    assert "new one starts" in distgpt(*stage.new, "--resume").stderr
    before = outcome(stage.run)
    assert "already holds a run" in distgpt(*stage.new, status=2).stderr
    advice = distgpt(*stage.new, "--resume").stderr.split("To train it further: ")[1]
    assert outcome(stage.run) == before
    distgpt(*shlex.split(advice, posix=os.name == "posix")[2:])
    rates = [record["lr"] for record in metrics_of(stage.run)]
    assert len(rates) == 2 * STEPS and rates[STEPS] < rates[STEPS + 5] > rates[-1] == rates[STEPS - 1]


def test_only_typed_options_are_compared(train, tmp_path):
    run = tmp_path / "run"
    train(run, steps=9, lr=0.01, stop_at=3)
    for change in ({"lr": 0.02}, {"width": 32}, {"steps": 8}, {"lines": True}, {"seed": 1}):
        with pytest.raises(InputError, match=f"cannot go on with --{next(iter(change))}") as caught:
            train(resume=run, log_every=5, **change)
        assert f"--resume {run} --log-every 5\n" in str(caught.value)
    assert (status(run)["state"], status(run)["step"]) == ("stopped", 3)

    assert "--shards 2 would use them" in train(resume=run, lr=0.01, workers=2, log_every=5, stop_at=6)
    assert status(run)["settings"]["shards"] == 1
    train(resume=run, shards=2)
    assert status(run)["settings"]["shards"] == 2
    assert [record["step"] for record in metrics_of(run)] == [1, 2, 3, 5, 9]
    seconds = [record["seconds"] for record in metrics_of(run)]
    assert seconds == sorted(seconds)


def test_workers_that_nobody_typed_follow_the_machine(train, tmp_path, monkeypatch):
    train(tmp_path / "run", workers=None, shards=2, steps=4, stop_at=2)
    monkeypatch.setattr(agreement, "usable_cores", lambda: 1)
    assert "workers 1, shards 2" in train(resume=tmp_path / "run")


def test_the_built_in_corpus_is_found_after_the_checkout_has_moved(train, tmp_path, monkeypatch):
    monkeypatch.setattr(run_text, "write_corpus", lambda path: write_corpus(path, 400))
    train(tmp_path / "run", data=None, steps=4, stop_at=2)
    shutil.rmtree(tmp_path / "data")
    monkeypatch.setattr(run_text, "home", lambda: tmp_path / "moved")
    description = RunFolder(tmp_path / "run").newest(print).description
    assert same_corpus(description, tmp_path / "run").fingerprint == description.fingerprint
    assert "Resuming from step 2" in train(resume=tmp_path / "run")


@posix
def test_going_back_needs_a_new_run_and_repeats_the_old_one(stage, undisturbed, tmp_path):
    stage.stop_at(26, "--save-every", 0)
    older, before = RunFolder(stage.run).file_of(24), outcome(stage.run)
    assert "--run" in distgpt("--resume", older, status=2).stderr
    distgpt("--resume", older, "--run", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == outcome(undisturbed())
    assert outcome(stage.run) == before

    lone = shutil.copy(older, tmp_path / "model.safetensors")
    distgpt("--resume", lone, "--run", tmp_path / "lone")
    assert status(tmp_path / "lone")["weights_sha256"] == status(undisturbed())["weights_sha256"]


def test_time_is_summed_over_resumes_and_completes_the_schedule(train, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(Clock, "now", lambda _: next(ticks) / 1000)  # The machine's speed has no say.
    run = tmp_path / "run"
    train(run, time=1, lr=0.01, lr_min=0.001, warmup=10**6, stop_at=10)
    assert status(run)["settings"]["steps"] is None
    for limit in (1, 2):  # The second extends it.
        before = status(run)["step"]
        train(resume=run, time=limit)
        records = metrics_of(run)[before:]
        assert records[-2]["seconds"] <= limit <= records[-1]["seconds"] + 0.1 and "val_loss" in records[-1]
        assert records[0]["lr"] < max(record["lr"] for record in records) > 0.005
        assert records[-1]["lr"] == pytest.approx(0.001)

    step = status(run)["step"]
    train(resume=run, steps=step + 5)  # That lifts the limit which has been reached.
    assert (status(run)["state"], status(run)["step"]) == ("finished", step + 5)


def test_patience_fades_out_keeps_the_best_and_survives_a_stop(train, tmp_path):
    (tmp_path / "other.txt").write_text("zyxw" * 50)  # Learning Portuguese only makes this less likely.
    options = {"val_data": tmp_path / "other.txt", "steps": 5000, "eval_every": 10, "patience": 4}
    run, stopped = tmp_path / "run", tmp_path / "stopped"
    assert "stopped improving" in train(run, **options)
    found, records = status(run), metrics_of(run)
    gave_up = found["best_step"] + 40
    assert found["step"] == gave_up + gave_up // 10
    assert records[-1]["lr"] < records[gave_up - 1]["lr"] / 20
    assert found["best_loss"] == min(record["val_loss"] for record in records if "val_loss" in record)
    assert saved_steps(run) == [found["best_step"], found["step"]]

    train(stopped, **options, stop_at=gave_up - 15)
    train(resume=stopped, stop_at=gave_up + 1)
    train(tmp_path / "pardoned", resume=stopped, patience=0, stop_at=gave_up + 20)
    assert status(tmp_path / "pardoned")["step"] == gave_up + 20
    train(resume=stopped)
    assert outcome(stopped) == outcome(run)
