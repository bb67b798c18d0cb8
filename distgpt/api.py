"""The Python API, which the command line uses too. It prints nothing. See docs/using-python.md."""

__lazy_modules__ = ["distgpt.engine.gradient_check", "distgpt.report.writing"]

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distgpt.engine.engines import load_engine
from distgpt.engine.gradient_check import Finding, check_model
from distgpt.errors import InputError, Logger, silent
from distgpt.inference.trained_model import TrainedModel, load_model
from distgpt.options import AnyPath, accepted, as_path
from distgpt.report.writing import write_report
from distgpt.runs.checkpoint import Description
from distgpt.runs.journal import Record
from distgpt.settings import Settings
from distgpt.startup.config import read_config
from distgpt.startup.forecast import Forecast
from distgpt.startup.session import Places, open_session, run_training
from distgpt.training.job import Sampler
from distgpt.training.listener import Listener
from distgpt.training.recorders import listeners_for

__all__ = ["Forecast", "Run", "TrainedModel", "check", "dry_run", "load", "report", "train"]


@dataclass(frozen=True, repr=False)
class Run:
    """A finished run. It can be passed wherever a run's path can."""

    path: Path
    description: Description  # its settings, vocabulary and progress
    trained: bool  # False if it had finished before this call
    rank: int = 0  # of this process, in a cluster

    @property
    def step(self) -> int:
        return self.description.progress.step

    @property
    def best_loss(self) -> float | None:
        return self.description.progress.best_loss

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run(path={str(self.path)!r}, step={self.step}, best_loss={self.best_loss})"


def train(
    data: AnyPath | Sequence[AnyPath] | None = None,
    *,
    run: AnyPath | None = None,
    resume: AnyPath | bool | None = None,
    init_from: AnyPath | None = None,
    tensorboard: bool | None = None,
    config: AnyPath | None = None,
    sampler: Sampler | None = None,
    callback: Callable[[Record], object] | None = None,
    listener: Listener | None = None,
    **options: Any,
) -> Run:
    """Train to the end. `options` are the command line's, as in `steps=500, weight_decay=0, time="10m"`.

    `config` is a TOML file of options. An argument wins over the file.
    `callback` gets each record of `metrics.jsonl`, and `listener` everything that the command line shows.
    `sampler(step, index, tokens)` says where each window starts. It runs in the workers, and is never stored.
    Raises InputError for what cannot be used, and StoppedError once a signal has saved and stopped the run.
    Under mpiexec or srun every rank calls this, and only rank 0's `callback` and `listener` hear anything.
    """
    options = _merged(
        config, options, data=data, run=run, resume=resume, init_from=init_from, tensorboard=tensorboard
    )
    folder, source, parent = _take_places(options)
    listeners = listeners_for(listener or Listener(), callback, bool(options.pop("tensorboard")), parent)
    finished = run_training(options, folder, source, parent, listeners, sampler)
    return Run(finished.run, finished.description, finished.trained, finished.rank)


def dry_run(
    data: AnyPath | Sequence[AnyPath] | None = None,
    *,
    run: AnyPath | None = None,
    resume: AnyPath | bool | None = None,
    init_from: AnyPath | None = None,
    config: AnyPath | None = None,
    sampler: Sampler | None = None,
    listener: Listener | None = None,
    **options: Any,
) -> Forecast:
    """The settings that `train` would use, and how long it would take. Trains nothing."""
    options = _merged(config, options, data=data, run=run, resume=resume, init_from=init_from)
    options.pop("tensorboard", None)
    places = _take_places(options)
    with open_session(options, places, listener, sampler) as session:
        return session.forecast()


def _merged(config: AnyPath | None, options: dict[str, Any], **named: Any) -> dict[str, Any]:
    """The arguments, with the file's value for each that is missing or None."""
    given, in_file = options | named, {} if config is None else read_config(as_path(config, "config"))
    return given | {name: value for name, value in in_file.items() if given.get(name) is None}


def _take_places(options: dict[str, Any]) -> Places:
    """Removes them from `options`."""
    run, resume, init_from = (options.pop(name) for name in ("run", "resume", "init_from"))
    return Places(
        None if run is None else as_path(run, "run"),
        bool(resume) if isinstance(resume, bool | None) else as_path(resume, "resume"),
        None if init_from is None else as_path(init_from, "init_from"),
    )


def check(*, engine: str = "compiled", tell: Logger = silent) -> list[Finding]:
    """Compare the model's backward pass with its forward pass. All is well if every finding `is_right`."""
    accepted(Settings, {"engine": engine})
    return list(check_model(None if engine == "python" else lambda: load_engine(engine, tell)))


def load(
    run: AnyPath, *, checkpoint: str = "best", engine: str = "compiled", tell: Logger = silent
) -> TrainedModel:
    """The model in a run's `best` or `last` checkpoint, or in one checkpoint file. `tell` gets warnings."""
    return load_model(as_path(run, "run"), checkpoint, engine, tell)


def report(
    run: AnyPath | Sequence[AnyPath],
    out: AnyPath | None = None,
    *,
    prompt: str | None = None,
    checkpoint: str = "best",
    engine: str = "compiled",
    tell: Logger = silent,
) -> Path:
    """Write one HTML page about a run, finished or not, or one that compares a list of runs.

    Returns its path: by default report.html in the run's folder, or comparison.html in the current one.
    """
    runs: Sequence[Any] = run if isinstance(run, list | tuple) else [run]
    if not runs:
        raise InputError("report needs at least one run.")
    models = [load(one, checkpoint=checkpoint, engine=engine, tell=tell) for one in runs]
    return write_report(models, None if out is None else as_path(out, "out"), prompt)
