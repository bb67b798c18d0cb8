import math
from dataclasses import replace
from pathlib import Path

import pytest

from distgpt.optim.schedule import Progress, context_divisor_at, is_last, learning_rate
from distgpt.runs.folder import RunFolder

STORED = RunFolder(Path(__file__).parent / "format-1" / "run").newest(print).description.settings
BASE = replace(STORED, lr=1.0, lr_min=0.01, warmup=100, steps=2000, schedule="linear")


def rates(settings, progress=None):
    progress = progress or Progress()
    return [
        learning_rate(settings, progress, step, 0) for step in range(progress.step + 1, settings.steps + 1)
    ]


def test_cosine_is_the_textbook_one():
    warm = [step / 100 for step in range(1, 101)]
    cool = [0.01 + 0.99 * (1 + math.cos(math.pi * step / 1900)) / 2 for step in range(1, 1901)]
    assert rates(replace(BASE, schedule="cosine")) == pytest.approx(warm + cool)


def test_linear_is_flat_and_then_falls():
    every = rates(BASE)
    assert [every[step - 1] for step in (50, 100, 800, 1400, 2000)] == pytest.approx([0.5, 1, 1, 0.505, 0.01])
    every = rates(replace(BASE, cooldown=0.9))
    assert [every[step - 1] for step in (200, 1100, 2000)] == pytest.approx([1, 0.505, 0.01])


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("steps", [10, 50, 100, 101])
def test_a_warm_up_too_long_for_the_run_is_shortened(schedule, steps):
    every = rates(replace(BASE, steps=steps, schedule=schedule))
    assert max(every) > 0.8 and every[-1] == pytest.approx(0.01)


def test_an_extension_warms_up_again():
    every = rates(replace(BASE, steps=6000), Progress(step=2000, warm_from=2000))
    assert [every[0], every[99], every[-1]] == pytest.approx([0.01, 1, 0.01])


def test_with_both_limits_the_one_further_along_decides():
    both = replace(BASE, time=100)
    assert learning_rate(both, Progress(), 200, 70) == learning_rate(both, Progress(), 1400, 10) < 1
    assert is_last(both, Progress(), 200, 100) and is_last(both, Progress(), 2000, 1)
    assert not is_last(both, Progress(), 1999, 99)


@pytest.mark.parametrize(("context", "first"), [(512, 32), (100, 7), (48, 32), (5, 1)])
def test_the_context_doubles_to_its_end_and_is_often_whole(context, first):
    settings = replace(BASE, context=context, first_context=first)
    lengths = [context // context_divisor_at(settings, Progress(), step, 0) for step in range(1, 2001)]
    assert set(lengths[9::10]) == set(lengths[-200:]) == {context}
    others = [length for step, length in enumerate(lengths, 1) if step % 10]
    assert others == sorted(others) and first <= others[0] < 2 * first
    assert context_divisor_at(settings, Progress(fade_from=10), 11, 0) == 1
