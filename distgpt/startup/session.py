"""One launch of a run: decides whether it begins, resumes or branches, and in which folder.

In a cluster the leader decides all that, and the other ranks follow.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distgpt.cluster.agreement import Hardware, agree_on_run
from distgpt.cluster.join import join
from distgpt.cluster.launcher import is_distributed
from distgpt.errors import InputError
from distgpt.optim.adam import State
from distgpt.options import accepted, command
from distgpt.runs.checkpoint import Checkpoint, Description
from distgpt.runs.claim import claim, claim_numbered, claim_vacant, require_vacant, resume_command, writing
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.owner import Ownership
from distgpt.settings import Settings
from distgpt.startup.forecast import Forecast, forecast_of, summary_of
from distgpt.startup.outgrown import outgrown_notice
from distgpt.startup.resume import continued, default_folder, extension, newest_run
from distgpt.startup.start import Start, followed_run, new_run, require_room_to_load, resumed_run
from distgpt.startup.supervise import supervise
from distgpt.system.formatting import display_path
from distgpt.system.signals import StopRequest
from distgpt.training.job import Sampler
from distgpt.training.listener import Listener, Recorder


@dataclass(frozen=True)
class Launch:
    """The run that a call trains, or finds finished."""

    run: Path
    description: Description
    trained: bool  # False if it had finished before this launch
    rank: int = 0


def run_training(
    options: Mapping[str, Any],
    run: Path | None = None,
    resume: Path | bool = False,
    init_from: Path | None = None,
    listener: Listener | None = None,
    sampler: Sampler | None = None,
) -> Launch:
    """Train to the end, or raise. `options` are those of `Settings` that the user gave."""
    with open_session(options, Places(run, resume, init_from), listener, sampler) as session:
        return session.train()


class Places(NamedTuple):
    """The options that name runs."""

    run: Path | None
    resume: Path | bool
    init_from: Path | None


@contextmanager
def open_session(
    options: Mapping[str, Any], places: Places, listener: Listener | None, sampler: Sampler | None
) -> Iterator[Session]:
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(StopRequest().listening())
        if is_distributed():
            stop.defer()  # Raising at just any moment could leave the other ranks in the middle of a message.
        ranks = join()
        cleanup.enter_context(ranks.together())
        typed = accepted(Settings, {name: value for name, value in options.items() if value is not None})
        yield Session(typed, places, Recorder(listener or Listener(), ranks), sampler, stop, cleanup)


class Session:
    """Each `_prepare` method sets `start`, and `claim_folder` for when all ranks have accepted it."""

    hardware: Hardware
    start: Start
    claim_folder: Callable[[], Launch]

    def __init__(
        self, typed: dict[str, Any], places: Places, recorder: Recorder, sampler: Sampler | None,
        stop: StopRequest, cleanup: ExitStack,
    ) -> None:  # fmt: skip
        self.typed, self.places, self.recorder, self.sampler = typed, places, recorder, sampler
        self.stop, self.cleanup, self.note, self.ranks = stop, cleanup, recorder.note, recorder.ranks
        self.owner: Ownership | None = None

    def train(self) -> Launch:
        run = self._agree(self._prepare, lambda: self.claim_folder())
        if run.trained:
            self.stop.check()
            self.start.description = run.description
            for line in summary_of(self.start):
                self.note(line)
            progress = supervise(self.start, RunFolder(run.run), self.owner, self.stop, self.recorder)
            path = self.owner.folder.path if self.owner else run.run
            run = replace(run, run=path, description=replace(run.description, progress=progress))
        return replace(run, rank=self.ranks.place.rank)

    def forecast(self) -> Forecast:
        """What training would do. No run's folder is made or touched."""
        forecast = self._agree(
            self._prepare_dry_run, lambda: forecast_of(self.start, self.hardware, self.note), dry_run=True
        )
        return replace(forecast, rank=self.ranks.place.rank)

    def _agree[Result](
        self,
        prepare: Callable[[Hardware], Description | None],
        confirm: Callable[[], Result],
        dry_run: bool = False,
    ) -> Result:
        def follow(description: Description | None) -> None:
            if description:
                self.start = followed_run(description, self.typed, self.sampler, self.recorder)

        options = self.typed | self.places._asdict() | {"sampler": bool(self.sampler), "dry_run": dry_run}
        return agree_on_run(self.ranks, options, prepare, follow, confirm)

    def _prepare(self, hardware: Hardware) -> Description | None:
        """The run to train, or None if it has already finished."""
        self.hardware, source, run = hardware, self._find_source(), self.places.run
        if source is None:
            return self._prepare_new(hardware)
        origin = RunFolder(source if source.is_dir() else source.parent)
        require_room_to_load(source)
        if run and run.resolve() != origin.path.resolve():
            return self._prepare_branch(source, origin, RunFolder(run))
        return self._prepare_resume(source, origin)

    def _prepare_dry_run(self, hardware: Hardware) -> Description:
        self.hardware = hardware
        if (source := self._find_source()) is None:
            return self._prepare_new(hardware)
        checkpoint = find_checkpoint(source, "last", self.note)
        self._start_from(checkpoint, source)
        return self.start.description

    def _find_source(self) -> Path | None:
        """What to resume, if anything."""
        run, resume, _ = self.places
        if isinstance(resume, Path):
            if not resume.exists():
                raise InputError(f"There is no run or checkpoint at {resume}.")
            return resume
        if not resume:
            return None
        found = newest_run(self.typed) if run is None else run if RunFolder(run).holds_a_run() else None
        if found is None:
            self.note("There is no run to resume, so a new one starts.")
        return found

    def _prepare_new(self, hardware: Hardware) -> Description:
        run, _, init_from = self.places
        if run:
            require_vacant(RunFolder(run))
        self.start = new_run(self.typed, init_from, hardware, self.sampler, self.recorder)

        def claim_folder() -> Launch:
            wanted = RunFolder(run or default_folder(self.typed))
            path = self._hold((claim_vacant if run else claim_numbered)(wanted, self.note)).folder.path
            if path != wanted.path and wanted.holds_a_run():
                self.note(
                    f"{display_path(wanted.path)} holds an earlier run. "
                    f"To resume that: {resume_command(wanted)}"
                )
            return Launch(path, self.start.description, trained=True)

        self.claim_folder = claim_folder
        return self.start.description

    def _prepare_resume(self, source: Path, origin: RunFolder) -> Description | None:
        if source.is_file() and origin.checkpoints()[:1] != [source]:
            raise InputError(
                f"{source} is not the newest checkpoint of a run. "
                f"To go on from it, name a new folder: {command('--resume', source, '--run', 'NEW')}"
            )
        if not origin.holds_a_run():
            raise InputError(f"{source} holds no run to resume.")
        owner = self._hold(
            claim(origin, self.note)
        )  # Before reading it, so that nobody else saves meanwhile.
        checkpoint = origin.newest(self.note, State._fields, set_aside=True)
        stored = checkpoint.description
        if continued(stored, self.typed, origin.path).progress.finished:
            origin.prune(finished=True)
            owner.crashed = False
            self.note(f"{display_path(origin.path)} has finished, at step {stored.progress.step}.")
            self.note(f"To train it further: {extension(stored, display_path(origin.path))}")
            self.claim_folder = lambda: Launch(origin.path, stored, trained=False)
            return None
        self._start_from(checkpoint, origin.path)
        self.claim_folder = lambda: Launch(origin.path, self.start.description, trained=True)
        return self.start.description

    def _prepare_branch(self, source: Path, origin: RunFolder, folder: RunFolder) -> Description:
        """Go on from a checkpoint in a new folder, which gets the metrics and the best model so far."""
        require_vacant(folder)
        checkpoint = find_checkpoint(source, "last", self.note, State._fields)
        self._start_from(checkpoint, source)
        description, progress = self.start.description, self.start.description.progress
        is_in_its_run = checkpoint.path == origin.file_of(progress.step)

        def claim_folder() -> Launch:
            self._hold(claim_vacant(folder, self.note))
            best = (
                None
                if progress.best_step in (None, progress.step)
                else origin.file_of(progress.best_step or 0)
            )
            for path in filter(None, (best, origin.metrics)) if is_in_its_run else ():
                with writing(folder), suppress(FileNotFoundError):
                    folder.copy_in(path)
            has_best = not best or (folder.path / best.name).exists()
            kept = progress if has_best else replace(progress, best_loss=None, best_step=None)
            return Launch(folder.path, replace(description, progress=kept), trained=True)

        self.claim_folder = claim_folder
        return description

    def _start_from(self, checkpoint: Checkpoint, run: Path) -> None:
        self.start = resumed_run(checkpoint, run, self.typed, self.sampler, self.recorder)
        for line in outgrown_notice(checkpoint.description, self.start, run, self.hardware):
            self.note(line)

    def _hold(self, owner: Ownership) -> Ownership:
        self.owner = self.cleanup.enter_context(closing(owner))
        return owner
