"""One launch of a run, from its options to its last save: takes the folder, starts the workers, cleans up."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distgpt.errors import InputError, StoppedError
from distgpt.files import shown
from distgpt.model.adam import State
from distgpt.model.parameters import initialize, parameter_count
from distgpt.options import accepted, command
from distgpt.runs.checkpoint import Checkpoint, Description
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.journal import Journal
from distgpt.runs.owner import Ownership, refuse_if_owned
from distgpt.settings import Settings
from distgpt.training.clock import Clock
from distgpt.training.inherit import inherit_weights
from distgpt.training.listener import Listener, Recorder, Running
from distgpt.training.loop import Trainer
from distgpt.training.pool import Pool, WorkersFailedError
from distgpt.training.resume import continued, default_folder, extension, newest_run
from distgpt.training.saving import Saver
from distgpt.training.server import ParameterServer
from distgpt.training.shared import Buffers, SharedBytes
from distgpt.training.signals import StopRequest
from distgpt.training.start import Start, new_run, resumed_run
from distgpt.training.tasks import Sampler, Tasks


@dataclass(frozen=True)
class Finished:
    run: Path
    description: Description
    trained: bool  # False if it had finished before this launch


def run_training(
    options: Mapping[str, Any],
    run: Path | None = None,
    resume: Path | bool = False,
    init_from: Path | None = None,
    listener: Listener | None = None,
    sampler: Sampler | None = None,
) -> Finished:
    """Train to the end, or raise. `options` are those of `Settings` that the user gave."""
    typed = accepted(Settings, {name: value for name, value in options.items() if value is not None})
    with ExitStack() as cleanup:
        session = Session(typed, Recorder(listener or Listener()), sampler, cleanup)
        source = resume if isinstance(resume, Path) else session.find_run(run) if resume else None
        return session.begin(run, init_from) if source is None else session.resume(source, run)


class Session:
    def __init__(
        self, typed: dict[str, Any], recorder: Recorder, sampler: Sampler | None, cleanup: ExitStack
    ) -> None:
        self.typed, self.recorder, self.sampler, self.cleanup = typed, recorder, sampler, cleanup
        self.stop = cleanup.enter_context(StopRequest().listening())
        self.clock = Clock()

    def find_run(self, run: Path | None) -> Path | None:
        found = newest_run(self.typed) if run is None else run if RunFolder(run).holds_a_run() else None
        if found is None:
            self.recorder.note("There is no run to resume, so a new one starts.")
        return found

    def begin(self, run: Path | None, init_from: Path | None) -> Finished:
        if run:
            _require_vacant(RunFolder(run))
        start = new_run(self.typed, init_from, self.sampler, self.recorder)
        wanted = run or default_folder(self.typed)
        with _writing(wanted):
            folder = RunFolder(run) if run else RunFolder.claim_new(wanted)
        if folder.path != wanted and RunFolder(wanted).holds_a_run():
            self.recorder.note(
                f"{shown(wanted)} holds an earlier run. To resume that: {command('--resume', shown(wanted))}"
            )
        return self.train(start, folder, self.own(folder, vacant=True))

    def resume(self, source: Path, run: Path | None) -> Finished:
        if not source.exists():
            raise InputError(f"There is no run or checkpoint at {source}.")
        origin = RunFolder(source if source.is_dir() else source.parent)
        if run and run.resolve() != origin.path.resolve():
            return self.branch(source, origin, RunFolder(run))
        if not origin.holds_a_run():
            raise InputError(f"{source} holds no run to resume.")
        if source.is_file() and origin.checkpoints()[:1] != [source]:
            raise InputError(
                f"{source} is not the newest checkpoint of a run. To go on from it, name a new --run."
            )
        owner = self.own(origin)
        checkpoint = origin.newest(self.recorder.note, State._fields, set_aside=True)
        if continued(checkpoint.description, self.typed, origin.path).progress.finished:
            origin.prune(finished=True)
            owner.crashed = False
            self.recorder.note(
                f"{shown(origin.path)} has finished, at step {checkpoint.description.progress.step}."
            )
            self.recorder.note(
                f"To train it further: {extension(checkpoint.description, shown(origin.path))}"
            )
            return Finished(origin.path, checkpoint.description, trained=False)
        start = resumed_run(checkpoint, origin.path, self.typed, self.sampler, self.recorder)
        del checkpoint  # Its tensors are about to be copied into shared memory.
        return self.train(start, origin, owner)

    def branch(self, source: Path, origin: RunFolder, folder: RunFolder) -> Finished:
        """Go on from a checkpoint in a new folder, which gets the metrics and the best model so far."""
        _require_vacant(folder)
        checkpoint: Checkpoint = find_checkpoint(source, "last", self.recorder.note, State._fields)
        start = resumed_run(checkpoint, source, self.typed, self.sampler, self.recorder)
        owner = self.own(folder, vacant=True)
        progress = start.description.progress
        is_in_its_run = checkpoint.path == origin.file_of(progress.step)
        best = origin.file_of(progress.step if progress.best_step is None else progress.best_step)
        with _writing(folder.path):
            for path in (best, origin.metrics) if is_in_its_run else ():
                if path.exists():
                    shutil.copyfile(path, folder.path / path.name)
        if progress.best_step != progress.step and not (folder.path / best.name).exists():
            start.description = replace(
                start.description, progress=replace(progress, best_loss=None, best_step=None)
            )
        del checkpoint
        return self.train(start, folder, owner)

    def own(self, folder: RunFolder, vacant: bool = False) -> Ownership:
        with _writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
            owner = self.cleanup.enter_context(closing(Ownership(folder.path, self.recorder.note)))
        if vacant and folder.holds_a_run():  # Another launch got here since we last looked.
            raise _occupied(folder)
        folder.remove_unfinished()
        return owner

    def train(self, start: Start, folder: RunFolder, owner: Ownership) -> Finished:
        job, description, recorder = start.job, start.description, self.recorder
        size = Buffers.size(parameter_count(job.shape), job.settings.shards)
        memory = self.cleanup.enter_context(closing(SharedBytes(size)))
        pool = self.cleanup.enter_context(closing(Pool(job, memory, self.clock, self.stop, recorder.fault)))
        server = ParameterServer(Tasks(job, memory), pool)
        is_new = start.state is None
        if start.state is None:
            job.engine[initialize](server.state.weights, job.shape, job.settings.seed, job.settings.init_std)
            if start.parent:
                inherit_weights(server.state.weights, job.shape, start.parent)
        else:
            for shared, stored in zip(server.state, start.state, strict=True):
                shared[:] = stored
            start.state = None

        self.stop.defer()
        with _writing(folder.path):
            journal = Journal(folder, description.progress.step)
            recorder.write_to(journal, description.progress.step)
            saver = Saver(description, journal, owner, self.clock, recorder.fault)
            saver.save(description.progress, server.state)
        recorder.note(f"Run:     {shown(folder.path)}")
        if not is_new:
            recorder.event("resume", f"Resuming from step {description.progress.step}.")
        trainer = Trainer(server, saver, description.progress, recorder)
        owner.crashed, owner.news = True, trainer.news
        how = f"To resume: {command('--resume', shown(folder.path))}"
        try:
            pool.start(job.settings.workers)
            if start.parent:
                recorder.note(f"The parent's loss on this held-out text is {server.validate():.4f}.")
            recorder.began(Running(folder, description, job.engine, lambda: server.state.weights))
            trainer.train()
        except (StoppedError, WorkersFailedError) as error:
            pool.close()
            cause = f"Stopped by {error.by.name}." if isinstance(error, StoppedError) else str(error)
            recorder.write_down(cause)
            saver.save_last(trainer.progress, server.state)
            owner.crashed = not isinstance(error, StoppedError)
            error.args = (f"{cause} Step {trainer.progress.step} is saved.\n{how}",)
            raise
        except Exception as error:
            recorder.write_down(str(error))
            raise
        pool.close()
        saver.save_last(trainer.progress, server.state)
        owner.crashed = False
        return Finished(folder.path, replace(description, progress=trainer.progress), trained=True)


def _require_vacant(folder: RunFolder) -> None:
    if folder.holds_a_run():
        refuse_if_owned(folder.path)
        raise _occupied(folder)


def _occupied(folder: RunFolder) -> InputError:
    how = command("--resume", shown(folder.path))
    return InputError(f"{folder.path} already holds a run. Use another --run, or resume it: {how}")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Fix that, or use another --run."
        ) from None
