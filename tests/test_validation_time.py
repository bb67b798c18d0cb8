"""Validation within --time. The clock here counts work, so that no test depends on a timing."""

import pickle
from itertools import pairwise

import pytest
from models import shape_of
from support import as_json, metrics_of

import distgpt as api
from distgpt.data.portuguese import write_corpus
from distgpt.inference.scoring import open_text, split_text, subset_tasks
from distgpt.runs.text import corpus_of
from distgpt.startup.speed import Stopwatch
from distgpt.training.pool import Pool
from distgpt.training.tasks import ComputeGradient, Score, TaskContext
from distgpt.training.watchdog import Clock

SHAPE = {"layers": 1, "heads": 2, "width": 16, "context": 16, "batch": 16, "workers": 1}
STEP_SECONDS = 0.25
TOKEN_SECONDS = STEP_SECONDS / 256  # Scoring is slower here than the rules assume.


@pytest.fixture
def held(tmp_path):
    write_corpus(tmp_path / "held.txt", 3000)
    return tmp_path / "held.txt"


@pytest.fixture
def clock(monkeypatch):
    """A list whose sum is the time."""
    spent, run = [], Pool.run

    def counted(pool, task, parts, *more):
        here = TaskContext(pickle.loads(pool.job.view()), pool.memory) if isinstance(task, Score) else None
        for part in parts:
            tokens = sum(stop - start for start, stop in task.ranges(here, part)) if here else 0
            spent.append(TOKEN_SECONDS * tokens + STEP_SECONDS * isinstance(task, ComputeGradient))
        return run(pool, task, parts, *more)

    monkeypatch.setattr(Pool, "run", counted)
    monkeypatch.setattr(Clock, "now", lambda _: sum(spent))
    monkeypatch.setattr(Stopwatch, "step_seconds", lambda *_: STEP_SECONDS)
    return spent


@pytest.mark.parametrize(
    "options", [{}, {"eval_every": 0}, {"eval_every": 1}, {"eval_every": 7}, {"val_tokens": 30_000}]
)
def test_a_run_with_much_held_out_text_ends_on_time(sentences, held, tmp_path, clock, options):
    api.train(sentences, val_data=held, **SHAPE, **options, time=100, run=tmp_path / "run")
    assert 92 < sum(clock) < 102
    last = metrics_of(tmp_path / "run")[-1]
    assert last["lr"] == pytest.approx(as_json("status", tmp_path / "run")["settings"]["lr_min"])
    assert "`eval` scores them all" in (tmp_path / "run" / "train.log").read_text(encoding="utf-8")


def test_the_subset_lasts_through_a_resume_and_scores_the_parent(sentences, held, tmp_path, clock):
    parent = api.train(sentences, val_data=held, **SHAPE, steps=20, run=tmp_path / "parent")
    clock.clear()
    still = {"val_data": held, "batch": 16, "workers": 1, "lr": 1e-30, "eval_every": 50}
    api.train(sentences, init_from=parent.path, **still, time=50, run=tmp_path / "child")
    assert sum(clock) < 55
    api.train(resume=tmp_path / "child", time=80, workers=2)
    (loss,) = {record["val_loss"] for record in metrics_of(tmp_path / "child") if "val_loss" in record}
    assert f"{loss:.4f}" in (tmp_path / "child" / "train.log").read_text(encoding="utf-8").split("step 1")[0]
    whole = parent.description.progress.best_loss
    assert loss != whole and loss == pytest.approx(whole, abs=0.05)
    assert as_json("eval", tmp_path / "child")["loss"] == pytest.approx(whole)


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("tokens", [1, 3000, 60_000])
def test_a_subset_is_spread_over_the_text_and_cut_where_sequences_begin(held, compiled, lines, tokens):
    corpus = corpus_of({"data": (held,), "lines": lines})
    text, shape = open_text(corpus.train, corpus.vocabulary), shape_of("rope", 1, 2, 16, 16, 60)
    ranges = [part for task in subset_tasks(compiled, text, shape, tokens) for part in task]
    assert sum(stop - start for start, stop in ranges) == pytest.approx(tokens, rel=0.05, abs=256)
    assert set(ranges) <= set(split_text(compiled, text, 0, text.length, 256, 16))
    starts = [0, *(start for start, _ in ranges), text.length]
    assert all(0 < after - before < 2 * text.length / len(ranges) for before, after in pairwise(starts))
