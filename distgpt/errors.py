"""The failures that users are told about in a sentence, without a traceback."""

import signal


class DistgptError(Exception):
    """The work cannot go on. The message gives the cause and, where there is one, the cure."""

    is_echo = False  # True on the other ranks of a cluster, when rank 0 raises it too


class InputError(DistgptError):
    """An option, a text or a checkpoint that the user supplied cannot be used."""


class NoRoomError(InputError):
    """The job does not fit in memory."""


class StoppedError(DistgptError):
    """A signal ended the run early. Whatever it had trained is saved."""

    def __init__(self, by: signal.Signals) -> None:
        super().__init__(f"Stopped by {by.name} before training began.")
        self.by = by

    def __reduce__(self) -> tuple[object, ...]:
        return StoppedError, (self.by,), vars(self) | {"args": self.args}


class RankLostError(DistgptError):
    """Another rank of a cluster is dead or out of reach. MPI cannot go on without it, so the job ends."""
