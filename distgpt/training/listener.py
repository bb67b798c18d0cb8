"""How a run tells its caller what is happening. The library itself prints nothing."""

from distgpt.runs.checkpoint import Progress
from distgpt.runs.journal import Journal, Record, log_note, step_line
from distgpt.settings import Settings


class Listener:
    """Hears everything and does nothing. Override what you need."""

    def note(self, text: str) -> None:
        """A line for people."""

    def began(self, settings: Settings) -> None:
        """The workers are ready."""

    def stepped(self, progress: Progress, loss: float) -> None:
        """After every step."""

    def logged(self, record: Record) -> None:
        """After each step that goes into `metrics.jsonl`."""


class Recorder(Listener):
    """Passes everything on, and writes it into the run's journal, once there is one."""

    def __init__(self, caller: Listener) -> None:
        self.caller = caller
        self._journal: Journal | None = None
        self._early: list[str] = []
        self._steps: int | None = None

    def write_to(self, journal: Journal) -> None:
        self._journal = journal
        for text in self._early:
            log_note(journal.folder, text)

    def note(self, text: str) -> None:
        self.write_down(text)
        self.caller.note(text)

    def write_down(self, text: str) -> None:
        """For the log alone."""
        if self._journal:
            log_note(self._journal.folder, text)
        else:
            self._early.append(text)

    def began(self, settings: Settings) -> None:
        self._steps = settings.steps
        self.caller.began(settings)

    def stepped(self, progress: Progress, loss: float) -> None:
        self.caller.stepped(progress, loss)

    def logged(self, record: Record) -> None:
        if self._journal:
            self._journal.record(record)
        self.write_down(step_line(record, self._steps))
        self.caller.logged(record)
