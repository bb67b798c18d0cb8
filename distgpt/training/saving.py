"""When to save, and what to do when saving fails."""

import dataclasses
from collections.abc import Callable

from distgpt.errors import DistgptError
from distgpt.model.adam import State
from distgpt.runs.checkpoint import Description, Progress
from distgpt.runs.journal import Journal
from distgpt.runs.owner import Ownership
from distgpt.training.clock import Clock

RETRY_SECONDS = 10.0


class Saver:
    def __init__(
        self,
        description: Description,
        journal: Journal,
        owner: Ownership,
        clock: Clock,
        tell: Callable[[str], None],
    ) -> None:
        self.description, self.journal, self.owner, self.clock, self.tell = (
            description,
            journal,
            owner,
            clock,
            tell,
        )
        self.folder, self.every = journal.folder, description.settings.save_every
        self._due = clock.now() + self.every
        self._unsaved_best: tuple[Progress, State] | None = None
        self._failing = False

    def save(self, progress: Progress, state: State) -> None:
        """Raises OSError if it cannot."""
        self.owner.check()
        self._due = self.clock.now() + self.every
        self.journal.sync()
        if self._unsaved_best and self._unsaved_best[0].step == progress.best_step:
            self.folder.save(
                dataclasses.replace(self.description, progress=self._unsaved_best[0]), self._unsaved_best[1]
            )
        self._unsaved_best = None
        self.folder.save(dataclasses.replace(self.description, progress=progress), state)
        self.folder.prune(progress.finished)

    def save_if_due(self, progress: Progress, state: State, step_seconds: float) -> None:
        """After a new best, or if the next step would put more than --save-every at risk. Never raises."""
        is_best = progress.best_step == progress.step
        if not is_best and (progress.skipped or self.clock.now() + step_seconds < self._due):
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

    def save_last(self, progress: Progress, state: State) -> None:
        """The run ends here, so a failure is an error."""
        try:
            self.save(progress, state)
        except OSError as error:
            raise DistgptError(
                f"Step {progress.step} could not be saved in {self.folder.path}: {error.strerror}. "
                "The earlier checkpoints are still there."
            ) from None
