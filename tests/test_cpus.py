"""The whole model on each path that DISTGPT_CPU can select on this CPU."""

import math
import os
import signal
from unittest import mock

import pytest
from support import weights_of

from distgpt import api
from distgpt.engine.engines import load_engine
from distgpt.engine.gradient_check import compare_engines, loss_and_gradient
from distgpt.engine.probe import random_batch, random_model
from distgpt.engine.target import CAP_VARIABLE, CAPS, this_machine
from distgpt.errors import StoppedError
from distgpt.model.parameters import ARCHITECTURES, Shape


def distinct_caps():
    """One for each kind of CPU that this one can stand in for."""
    kinds = {}
    for cap in CAPS:
        with mock.patch.dict(os.environ, {CAP_VARIABLE: cap}):
            kinds.setdefault(this_machine()[2:], cap)
    return list(kinds.values())


@pytest.fixture(params=distinct_caps())
def engine(request, monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, request.param)
    return load_engine("compiled")


def test_gradients_match_the_interpreter_and_rounding_keeps_them_near(engine):
    assert compare_engines(engine).is_right
    shape = Shape(ARCHITECTURES["rope"], layers=2, heads=2, width=96, context=150, vocabulary=300)
    model, batch = random_model(shape), random_batch(shape, [150, 71])
    _, exact = loss_and_gradient(engine, model, batch)
    for precision in filter(engine.target.path, ("bf16", "int8")):
        _, rounded = loss_and_gradient(engine, model, batch, precision)
        assert 1e-3 < math.dist(rounded, exact) / math.hypot(*exact) < 0.2


def test_a_resumed_run_ends_with_the_same_bits(engine, sentences, tmp_path):
    def interrupt(record):
        if record["step"] == 3:
            signal.raise_signal(signal.SIGINT)

    options = {"layers": 1, "heads": 2, "width": 96, "context": 40, "batch": 4, "steps": 6, "log_every": 1}
    options |= {"shards": 2, "val_tokens": 100}
    whole = api.train(sentences, run=tmp_path / "whole", workers=2, **options)
    assert (whole.description.settings.precision == "fp32") == (not engine.target.int8)
    with pytest.raises(StoppedError):
        api.train(sentences, run=tmp_path / "stopped", workers=1, callback=interrupt, **options)
    api.train(resume=tmp_path / "stopped")
    assert weights_of(tmp_path / "stopped") == weights_of(tmp_path / "whole")
