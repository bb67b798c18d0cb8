"""One launch of a run: decides whether it begins, resumes or branches, and in which folder.

In a cluster the leader decides all that, and the other ranks follow.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from distgpt.cluster.join import join
from distgpt.cluster.launcher import has_company
from distgpt.errors import InputError
from distgpt.files import shown
from distgpt.launching.agree import require_same_launch
from distgpt.launching.forecast import Forecast, forecast_of, summary_of
from distgpt.launching.resume import continued, default_folder, extension, newest_run
from distgpt.launching.start import Start, followed_run, new_run, own_cores, require_room_to_load, resumed_run
from distgpt.launching.supervise import supervise
from distgpt.model.adam import State
from distgpt.options import accepted, command
from distgpt.runs.checkpoint import Description
from distgpt.runs.claim import claim, claim_numbered, claim_vacant, require_vacant, resume_command, writing
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.owner import Ownership
from distgpt.settings import Settings
from distgpt.training.listener import Listener, Recorder
from distgpt.training.signals import StopRequest
from distgpt.training.tasks import Sampler


@dataclass(frozen=True)
class Finished:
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
) -> Finished:
    """Train to the end, or raise. `options` are those of `Settings` that the user gave."""
    with open_session(options, listener, sampler, run=run, resume=resume, init_from=init_from) as session:
        if not session.ranks.leads:
            return session.follow()
        source = session.find_source(run, resume)
        return session.begin(run, init_from) if source is None else session.resume(source, run)


@contextmanager
def open_session(
    options: Mapping[str, Any], listener: Listener | None, sampler: Sampler | None, **asked: object
) -> Iterator[Session]:
    """`asked` is the rest of what all ranks of a cluster must agree on."""
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(StopRequest().listening())
        if has_company():
            stop.defer()  # Raising at just any moment could leave the other ranks in the middle of a message.
        ranks = join()
        cleanup.enter_context(ranks.together())
        typed = accepted(Settings, {name: value for name, value in options.items() if value is not None})
        require_same_launch(ranks, typed | asked | {"sampler": sampler is not None})
        yield Session(typed, Recorder(listener or Listener(), ranks), sampler, stop, cleanup)


class Session:
    def __init__(
        self,
        typed: dict[str, Any],
        recorder: Recorder,
        sampler: Sampler | None,
        stop: StopRequest,
        cleanup: ExitStack,
    ) -> None:
        self.typed, self.recorder, self.sampler, self.cleanup = typed, recorder, sampler, cleanup
        self.stop, self.note, self.ranks = stop, recorder.note, recorder.ranks
        self.fewest_workers = min(self.ranks.share(typed.get("workers") or own_cores(self.ranks)))

    def follow(self) -> Finished:
        """Each `share` here meets one of the leader's."""
        rank, news = self.ranks.place.rank, self.ranks.share(cast(Any, None))[0]
        if isinstance(news, Finished):
            return replace(news, rank=rank)
        start = followed_run(news, self.typed, self.sampler, self.recorder)
        return replace(self._train(start, None), rank=rank)

    def find_source(self, run: Path | None, resume: Path | bool) -> Path | None:
        """What to resume, if anything."""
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

    def forecast(self, run: Path | None, resume: Path | bool, init_from: Path | None) -> Forecast:
        """What training would do. No run's folder is made or touched."""
        forecast = None
        if not self.ranks.leads:
            followed_run(self.ranks.share(cast(Any, None))[0], self.typed, self.sampler, self.recorder)
        elif source := self.find_source(run, resume):
            checkpoint = find_checkpoint(source, "last", self.note)
            start = resumed_run(checkpoint, source, self.typed, self.sampler, self.recorder)
            forecast = forecast_of(start, self.note)
        else:
            forecast = forecast_of(self._new_run(run, init_from), self.note)
        return replace(cast(Forecast, self.ranks.share(forecast)[0]), rank=self.ranks.place.rank)

    def _new_run(self, run: Path | None, init_from: Path | None) -> Start:
        if run:
            require_vacant(RunFolder(run))
        return new_run(self.typed, init_from, self.fewest_workers, self.sampler, self.recorder)

    def begin(self, run: Path | None, init_from: Path | None) -> Finished:
        start = self._new_run(run, init_from)
        wanted = RunFolder(run or default_folder(self.typed))
        owner = self._hold((claim_vacant if run else claim_numbered)(wanted, self.note))
        if owner.folder.path != wanted.path and wanted.holds_a_run():
            self.note(f"{shown(wanted.path)} holds an earlier run. To resume that: {resume_command(wanted)}")
        return self._train(start, owner)

    def resume(self, source: Path, run: Path | None) -> Finished:
        origin = RunFolder(source if source.is_dir() else source.parent)
        require_room_to_load(source)
        if run and run.resolve() != origin.path.resolve():
            return self.branch(source, origin, RunFolder(run))
        if source.is_file() and origin.checkpoints()[:1] != [source]:
            raise InputError(
                f"{source} is not the newest checkpoint of a run. "
                f"To go on from it, name a new folder: {command('--resume', source, '--run', 'NEW')}"
            )
        if not origin.holds_a_run():
            raise InputError(f"{source} holds no run to resume.")
        owner = self._hold(claim(origin, self.note))
        checkpoint = origin.newest(self.note, State._fields, set_aside=True)
        stored = checkpoint.description
        if continued(stored, self.typed, origin.path).progress.finished:
            origin.prune(finished=True)
            owner.crashed = False
            self.note(f"{shown(origin.path)} has finished, at step {stored.progress.step}.")
            self.note(f"To train it further: {extension(stored, shown(origin.path))}")
            return self.ranks.share(Finished(origin.path, stored, trained=False))[0]
        start = resumed_run(checkpoint, origin.path, self.typed, self.sampler, self.recorder)
        del checkpoint  # Its tensors are about to be copied into shared memory.
        return self._train(start, owner)

    def branch(self, source: Path, origin: RunFolder, folder: RunFolder) -> Finished:
        """Go on from a checkpoint in a new folder, which gets the metrics and the best model so far."""
        require_vacant(folder)
        checkpoint = find_checkpoint(source, "last", self.note, State._fields)
        start = resumed_run(checkpoint, source, self.typed, self.sampler, self.recorder)
        owner = self._hold(claim_vacant(folder, self.note))
        progress = start.description.progress
        best = (
            None if progress.best_step in (None, progress.step) else origin.file_of(progress.best_step or 0)
        )
        if checkpoint.path == origin.file_of(progress.step):  # Otherwise its neighbours are strangers.
            for path in filter(None, (best, origin.metrics)):
                with writing(folder), suppress(FileNotFoundError):
                    folder.copy_in(path)
        if best and not (folder.path / best.name).exists():
            progress = replace(progress, best_loss=None, best_step=None)
            start.description = replace(start.description, progress=progress)
        del checkpoint
        return self._train(start, owner)

    def _hold(self, owner: Ownership) -> Ownership:
        return self.cleanup.enter_context(closing(owner))

    def _train(self, start: Start, owner: Ownership | None) -> Finished:
        self.stop.check()
        for line in summary_of(start):
            self.note(line)
        # Branching may have changed the progress since the others were told of the run.
        path, progress = self.ranks.share(
            (owner.folder.path if owner else Path(), start.description.progress)
        )[0]
        start.description = replace(start.description, progress=progress)
        progress = supervise(start, RunFolder(path), owner, self.stop, self.recorder)
        return Finished(path, replace(start.description, progress=progress), trained=True)
