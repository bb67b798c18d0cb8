"""When to save, and what to do when saving fails."""

from dataclasses import replace

from distgpt.errors import DistgptError
from distgpt.model.adam import State
from distgpt.runs.checkpoint import Description, Progress
from distgpt.runs.claim import resume_command
from distgpt.runs.folder import Tell
from distgpt.runs.journal import Journal
from distgpt.training.clock import Clock

RETRY_SECONDS = 10.0


class Saver:
    def __init__(self, description: Description, journal: Journal, clock: Clock, tell: Tell) -> None:
        self.description, self.journal, self.clock, self.tell = description, journal, clock, tell
        self.folder, self.every = journal.folder, description.settings.save_every
        self._due = clock.now() + self.every
        self._unsaved_best: tuple[Progress, State] | None = None
        self._failing = False

    def save(self, progress: Progress, state: State) -> None:
        """Raises OSError if it cannot."""
        self._due = self.clock.now() + self.every
        self.journal.sync()
        if self._unsaved_best and self._unsaved_best[0].step == progress.best_step:
            self.folder.save(replace(self.description, progress=self._unsaved_best[0]), self._unsaved_best[1])
        self._unsaved_best = None
        self.folder.save(replace(self.description, progress=progress), state)
        self.folder.prune(progress.finished)

    def save_if_due(self, progress: Progress, state: State, next_seconds: float) -> None:
        """After a new best, or if the next step would put more than --save-every at risk."""
        is_best = progress.best_step == progress.step
        if not is_best and (progress.skipped or self.clock.now() + next_seconds < self._due):
            return
        try:
            self.save(progress, state)
        except OSError as error:
            self._due = self.clock.now() + min(self.every, RETRY_SECONDS)
            if is_best:
                self._unsaved_best = (
                    progress,
                    State(*(memoryview(bytearray(part)).cast("f") for part in state)),
                )
            if not self._failing:
                self.tell(
                    f"Warning: cannot save in {self.folder.path}: {error.strerror}. "
                    "Training goes on, and saving is tried again."
                )
            self._failing = True
        else:
            if self._failing:
                self.tell(f"Saving works again: step {progress.step} is saved.")
            self._failing = False

    def save_last(self, progress: Progress, state: State, cause: str = "") -> None:
        """The run ends here, so a failure is an error. `cause` says why it ends, if that is early."""
        try:
            self.folder.path.mkdir(parents=True, exist_ok=True)  # It may have been moved from under us.
            self.save(progress, state)
        except OSError as error:
            raise DistgptError(
                f"{cause} Step {progress.step} could not be saved in {self.folder.path}: {error.strerror}.\n"
                f"To resume from an earlier step: {resume_command(self.folder)}".lstrip()
            ) from None
