"""Taking a folder to train in, so that no run is ever overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distgpt.errors import InputError, Logger
from distgpt.options import command
from distgpt.runs.folder import RunFolder, numbered
from distgpt.runs.owner import OccupiedError, Ownership, refuse_if_owned
from distgpt.system.formatting import display_path


def claim(folder: RunFolder, log: Logger) -> Ownership:
    """Become its owner, and clear away what a killed one has left."""
    with writing(folder):
        folder.path.mkdir(parents=True, exist_ok=True)
        owner = Ownership(folder, log)
    folder.remove_unfinished()
    return owner


def claim_vacant(folder: RunFolder, log: Logger) -> Ownership:
    require_vacant(folder)
    owner = claim(folder, log)
    if folder.holds_a_run():  # Another launch came and went since we looked.
        owner.close()
        raise _occupied(folder)
    return owner


def claim_numbered(wanted: RunFolder, log: Logger) -> Ownership:
    """The first of `wanted`, `wanted`-2, -3... that holds no run, and that no other launch has taken."""
    paths = numbered(wanted.path)
    while True:
        with suppress(OccupiedError):
            if not (path := next(paths)).is_file():
                return claim_vacant(RunFolder(path), log)


def require_vacant(folder: RunFolder) -> None:
    if folder.holds_a_run():
        refuse_if_owned(folder)
        raise _occupied(folder)


def _occupied(folder: RunFolder) -> OccupiedError:
    return OccupiedError(
        f"{folder.path} already holds a run. Use another --run, or resume it: {resume_command(folder)}"
    )


def resume_command(folder: RunFolder) -> str:
    return command("--resume", display_path(folder.path))


@contextmanager
def writing(folder: RunFolder) -> Iterator[None]:
    """For writes that come before training, whose failure is a reason not to start."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder.path}: {error.strerror}. Fix that, or use another --run."
        ) from None
