"""Where training windows start, and shards whose windows have nothing to predict."""

from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from models import PYTHON, distance
from support import TINY, distgpt, metrics_of, weights_of

import distgpt as api
from distgpt.cluster.ranks import ALONE
from distgpt.data.batches import Text, golden_ratio_starts
from distgpt.data.windows import EvenWindows
from distgpt.engine.engines import allocate
from distgpt.model.initialization import initialize
from distgpt.model.matrix import row
from distgpt.model.parameters import parameter_count
from distgpt.optim.schedule import Progress, context_divisor_at
from distgpt.runs.checkpoint import FORMAT
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.text import corpus_of
from distgpt.training.job import Job
from distgpt.training.shared import Buffers, SharedBytes
from distgpt.training.tasks import ComputeGradient, TaskContext, run_here

STORED = RunFolder(Path(__file__).parent / "format-1" / "run").newest(print).description.settings


@contextmanager
def tasks_of(text, engine, first_format=FORMAT, sampler=None, **changes):
    settings = replace(STORED, data=(str(text),), val_data=(), **changes)
    job = Job(settings, corpus_of(vars(settings)), engine, sampler, ALONE, first_format)
    with closing(SharedBytes(Buffers.size(parameter_count(job.shape), settings.shards, ALONE))) as memory:
        yield TaskContext(job, memory)


@pytest.mark.parametrize("by_clock", [False, True])
@pytest.mark.parametrize(("context", "first", "batch"), [(512, 32, 4), (100, 7, 3), (64, 0, 2)])
@pytest.mark.parametrize("tokens", [2049, 10_007, 65_536, 150_000, 1_003_848])
def test_one_pass_sees_nearly_all_of_the_text(tokens, context, first, batch, by_clock):
    steps = -(-tokens // (batch * context))
    limits = {"steps": None, "time": 100} if by_clock else {"steps": steps}
    settings = replace(STORED, context=context, first_context=first, batch=batch, shards=1, **limits)
    windows, seen = EvenWindows(settings, tokens), bytearray(2 * tokens)
    for step in range(1, steps + 1):
        context_divisor = context_divisor_at(settings, Progress(), step, 100 * (step / steps) ** 2)
        for window in range(batch * context_divisor):
            start = windows.start(step, context_divisor, window)
            seen[start : start + context // context_divisor] = b"\1" * (context // context_divisor)
    share = sum(map(max, seen[:tokens], seen[tokens:], strict=True)) / tokens
    assert share > 0.9 if first else share == 1


@pytest.mark.parametrize("step", [1, 2**32, 10**15])
def test_any_stretch_of_a_run_is_spread_over_the_text(step):
    windows = EvenWindows(replace(STORED, context=64, batch=2000), 5 * 10**9)
    visits = Counter(100 * windows.start(step, 1, i) // windows.tokens for i in range(2000))
    assert sorted(visits) == list(range(100))
    assert 18 <= min(visits.values()) <= max(visits.values()) <= 22  # Independent draws: about 10 to 32


def test_the_short_windows_of_a_step_are_not_neighbours():
    windows = EvenWindows(replace(STORED, context=256, first_context=32, batch=4), 10**6)
    starts = sorted(windows.start(101, 8, i) for i in range(32))
    assert min(after - before for before, after in pairwise(starts)) > 256


def test_each_pass_cuts_the_text_at_other_places():
    windows = EvenWindows(replace(STORED, context=64, batch=100), 6400)
    assert len({windows.start(step, 1, 0) % 64 for step in range(1, 21)}) > 12


@pytest.mark.parametrize("first_format", [1, 2])
def test_a_run_of_an_earlier_format_keeps_its_windows(sentences, compiled, first_format):
    shape = {"context": 16, "batch": 2, "shards": 1, "windows": "even", "seed": 7}
    with tasks_of(sentences, compiled, first_format, **shape) as tasks:
        run_here(ComputeGradient(0, 5, 2, range(tasks.settings.batch)), tasks)
        golden_ratio_starts(expected := allocate(4, "q"), 4, tasks.train, 7, 5 * 4)
        assert list(tasks.starts[:4]) == list(expected)
    for engine in (PYTHON, compiled):
        text = Text(memoryview(bytearray(2)).cast("H"), 5 * 10**9, 0, -1)
        engine[golden_ratio_starts](starts := allocate(3, "q"), 3, text, 7, 10**15)
        assert list(starts) == [4155573316, 1065403373, 2975233430]


def test_a_growing_context_gives_the_same_bits_on_any_workers_and_through_a_resume(sentences, tmp_path):
    options = {"layers": 1, "width": 16, "context": 64, "first_context": 8, "batch": 4, "shards": 3}
    options |= {"steps": 40, "log_every": 1}

    def interrupt(record):
        if record["step"] == 13:
            raise KeyError

    api.train(sentences, **options, workers=1, run=tmp_path / "whole")
    with pytest.raises(KeyError):
        api.train(sentences, **options, workers=3, run=tmp_path / "cut", callback=interrupt)
    api.train(resume=tmp_path / "cut", workers=2)
    assert weights_of(tmp_path / "whole") == weights_of(tmp_path / "cut")


@pytest.mark.parametrize("empty", [range(512), range(512, 1024), range(1024)])
def test_windows_with_nothing_to_predict_add_nothing_to_the_gradient(sentences, compiled, empty):
    def sampler(step, index, tokens):
        return tokens - 1 if index in empty else 3  # The last token is an <EOS>.

    shape = {"context": 1, "first_context": 0, "batch": 1024, "shards": 1, "dropout": 0}
    with tasks_of(sentences, compiled, sampler=sampler, **shape) as tasks:
        initialize(tasks.buffers.states[0].weights, tasks.shape, 1, 0, compiled.__getitem__)
        slot = row(tasks.buffers.slots, 0)
        slot[0] = slot[-1] = float("nan")  # What an earlier step left must not survive.
        loss, tokens, _ = run_here(ComputeGradient(0, 1, 1, range(1024)), tasks)
        assert tokens == 1024 - len(empty)
        assert (loss > 0) == any(slot) == (tokens > 0)
        assert all(value == value for value in slot)


def test_steps_and_shards_with_no_rows_train_as_in_the_python_engine(tmp_path):
    (tmp_path / "letters.txt").write_text("\n".join("abcdefghijklmnopqrstuvwxyz" * 8))
    words = ["--data", tmp_path / "letters.txt", "--lines", *TINY, "--context", 1, "--batch", 2]
    words += ["--steps", 60, "--workers", 2, "--log-every", 1, "--windows", "random"]
    weights = []
    for engine in ("python", "compiled"):
        assert "replaced" not in distgpt(*words, "--engine", engine, "--run", tmp_path / engine).stderr
        assert any(record["grad_norm"] == 0 for record in metrics_of(tmp_path / engine))
        weights.append(find_checkpoint(tmp_path / engine, "last", print, ("weights",)).state.weights)
    assert distance(*weights) < 1e-3
