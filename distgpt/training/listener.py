"""How a run tells its caller what is happening. The library itself prints nothing."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from distgpt.cluster.ranks import Ranks
from distgpt.engine.engines import Engine
from distgpt.model.matrix import Floats
from distgpt.optim.schedule import Progress
from distgpt.runs.checkpoint import Description
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import Journal, Record, step_line


@dataclass(frozen=True)
class Running:
    """A run whose workers are ready."""

    folder: RunFolder
    description: Description  # as this launch found it
    engine: Engine
    weights: Callable[[], Floats]  # the latest, which stay valid until the listener returns


class Listener:
    """Every method does nothing. Override those that you need."""

    def note(self, text: str) -> None:
        """A line for people."""

    def began(self, run: Running) -> None:
        """The workers are ready."""

    def stepped(self, progress: Progress, loss: float) -> None:
        """After every step."""

    def logged(self, record: Record) -> None:
        """After each step that goes into `metrics.jsonl`."""


class Recorder(Listener):
    """Passes everything on, and writes it into the run's journal, once there is one.

    In a cluster only the leader does so. The other ranks pass on only their own notes and faults.
    """

    def __init__(self, caller: Listener, ranks: Ranks) -> None:
        self.caller, self.ranks = caller if ranks.is_leader else Listener(), ranks
        ranks.deliver_to(self.own)
        self._journal: Journal | None = None
        self._early: list[str] = []
        self._steps: int | None = None
        self._step = 0

    def write_to(self, journal: Journal | None, step: int) -> None:
        self._journal, self._step = journal, step
        for text in self._early if journal else ():
            self.log_only(text)

    def note(self, text: str) -> None:
        self.log_only(text)
        self.caller.note(text)

    def event(self, kind: str, text: str) -> None:
        """A note that also goes into `events.jsonl`: a `resume` or a `fault`."""
        if self._journal:
            self._journal.event(self._step, kind, text)
        self.note(text)

    def fault(self, text: str) -> None:
        self.event("fault", text)

    def own(self, kind: str, text: str) -> None:
        """A `note` or a `fault` that no other rank knows of."""
        if not self.ranks.is_leader:
            self.ranks.post(kind, text)
        elif kind == "note":
            self.note(text)
        else:
            self.event(kind, text)

    def log_only(self, text: str) -> None:
        """For the log alone."""
        if self._journal:
            self._journal.note(text)
        elif self.ranks.is_leader:
            self._early.append(text)

    def began(self, run: Running) -> None:
        self._steps = run.description.settings.steps
        self.caller.began(run)

    def stepped(self, progress: Progress, loss: float) -> None:
        self._step = progress.step
        self._avoid_other_runs()
        self.caller.stepped(progress, loss)

    def logged(self, record: Record) -> None:
        self._avoid_other_runs()
        if self._journal:
            self._journal.record(record)
        self.log_only(step_line(record, self._steps))
        self.caller.logged(record)

    def _avoid_other_runs(self) -> None:
        """Listeners write in the run's folder too. So if another has its path, do not wait for a save."""
        if self._journal and self._journal.owner.is_displaced() and os.path.exists(self._journal.folder.path):
            with suppress(OSError):  # The next save tries again, and reports the failure.
                self._journal.restore_folder(self.fault)
