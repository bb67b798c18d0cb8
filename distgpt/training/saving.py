"""When to save, and what to do when saving fails."""

from collections.abc import Callable
from copy import replace

from distgpt.cluster.ranks import Ranks
from distgpt.errors import DistgptError, Logger
from distgpt.optim.adam import State
from distgpt.optim.schedule import Progress
from distgpt.runs.checkpoint import Description
from distgpt.runs.claim import resume_command
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import Journal

RETRY_SECONDS = 10.0


class Saver:
    """In a cluster the rank that has the `journal` writes, and all learn whether it could."""

    def __init__(
        self,
        description: Description,
        folder: RunFolder,
        journal: Journal | None,
        ranks: Ranks,
        now: Callable[[], float],
        log: Logger,
    ) -> None:
        self.description, self.folder, self.journal = description, folder, journal
        self.ranks, self.now, self.log = ranks, now, log
        self.every = description.settings.save_every
        self._due = now() + self.every
        self._unsaved_best: tuple[Progress, State] | None = None
        self._failing = False

    def save(self, progress: Progress, state: State) -> None:
        """Raises OSError if it cannot."""
        self._due = self.now() + self.every
        failure = None
        try:
            if self.journal:
                self.journal.restore_folder(self.log)
                self.journal.sync()
                with self.journal.owner.held.saving(progress):
                    self._write(progress, state)
                self.folder.prune(progress.finished)
        except OSError as error:
            failure = error
        if failure := self.ranks.all_gather(failure)[0]:
            raise failure

    def _write(self, progress: Progress, state: State) -> None:
        if self._unsaved_best and self._unsaved_best[0].step == progress.best_step:
            self.folder.save(replace(self.description, progress=self._unsaved_best[0]), self._unsaved_best[1])
        self._unsaved_best = None
        self.folder.save(replace(self.description, progress=progress), state)

    def save_if_due(self, progress: Progress, state: State, next_seconds: float) -> None:
        """After a new best, or if the next step would put more than --save-every at risk."""
        is_best = progress.best_step == progress.step
        if not is_best and (progress.skipped or self.now() + next_seconds < self._due):
            return
        try:
            self.save(progress, state)
        except OSError as error:
            self._due = self.now() + min(self.every, RETRY_SECONDS)
            if is_best and self.journal:
                self._unsaved_best = (
                    progress,
                    State(*(memoryview(bytearray(part)).cast("f") for part in state)),
                )
            if not self._failing:
                self.log(
                    f"Warning: cannot save in {self.folder.path}: {error.strerror}. "
                    "Training goes on, and saving is tried again."
                )
            self._failing = True
        else:
            if self._failing:
                self.log(f"Saving works again: step {progress.step} is saved.")
            self._failing = False

    def save_last(self, progress: Progress, state: State, cause: str = "") -> None:
        """The run ends here, so a failure is an error. `cause` says why it ends, if that is early."""
        try:
            self.save(progress, state)
        except OSError as error:
            raise DistgptError(
                f"{cause} Step {progress.step} could not be saved in {self.folder.path}: {error.strerror}.\n"
                f"To resume from an earlier step: {resume_command(self.folder)}".lstrip()
            ) from None
