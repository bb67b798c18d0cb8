"""A run's folder: naming, finding, saving and pruning its checkpoints."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from distgpt.errors import InputError, Logger
from distgpt.optim.adam import State
from distgpt.runs.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    Description,
    read_checkpoint,
    read_description,
    write_checkpoint,
)
from distgpt.system.files import remove_staging, staged

NEWEST_KEPT = 3
DAMAGED = ".damaged"
SAVING = ".saving"  # begins the name of the folder in which a file is staged


class RunFolder:
    """`path` changes if another run takes it during training, so keep the folder and not its paths."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def history(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def heartbeat(self) -> Path:
        return self.path / ".owner"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def file_of(self, step: int) -> Path:
        return self.path / f"step-{step:08}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in self.path.glob("step-*"))
        return [self.path / name[0] for name in sorted(filter(None, names), key=lambda name: -int(name[1]))]

    def holds_a_run(self) -> bool:
        """Even one without a readable checkpoint, which a fresh start must not hide."""
        return any(self.path.glob("*.safetensors*")) or self.metrics.exists()

    def peek(self) -> tuple[Description, float] | None:
        """What the newest readable header says, and when it was written. Quick, but unchecked."""
        for path in self.checkpoints():
            with contextlib.suppress(OSError, InputError):
                return read_description(path), path.stat().st_mtime
        return None

    def newest(self, log: Logger, keep: tuple[str, ...] = (), set_aside: bool = False) -> Checkpoint:
        """The newest checkpoint that is whole. Only the run's owner may `set_aside` newer, damaged ones."""
        damaged: dict[Path, DamagedCheckpointError] = {}
        gone: set[Path] = set()
        while left := [path for path in self.checkpoints() if path not in damaged and path not in gone]:
            try:
                found = read_checkpoint(left[0], keep)
            except FileNotFoundError:  # The trainer has saved newer ones since we looked.
                gone.add(left[0])
            except DamagedCheckpointError as error:
                damaged[left[0]] = error
            else:
                for path, cause in damaged.items():
                    if set_aside:
                        path.replace(path.with_name(path.name + DAMAGED))
                    aside = f" Set it aside as {path.name}{DAMAGED}." if set_aside else ""
                    log(f"{cause}{aside} Using {found.path.name}.")
                return found
        raise InputError("\n".join([f"{self.path} holds no good checkpoint.", *map(str, damaged.values())]))

    def best(self, log: Logger, keep: tuple[str, ...] = ()) -> Checkpoint:
        """The checkpoint with the lowest validation loss: the newest, while there has been no validation."""
        newest = self.newest(log, keep)
        progress = newest.description.progress
        if progress.best_step is None or progress.best_step == progress.step:
            return newest
        try:
            return read_checkpoint(self.file_of(progress.best_step), keep)
        except FileNotFoundError:
            if not newest.path.exists():  # Both were pruned while we read.
                return self.best(log, keep)
            log(f"The best checkpoint, of step {progress.best_step}, is gone. Using {newest.path.name}.")
        except DamagedCheckpointError as error:
            log(f"{error} Using {newest.path.name}.")
        return newest

    def save(self, description: Description, state: State) -> None:
        """Raises OSError if it cannot, and then leaves the folder as it was."""
        with staged(self.file_of(description.progress.step), SAVING) as written:
            write_checkpoint(written, description, state)
            with contextlib.suppress(OSError):  # safetensors makes it private; follow the umask instead.
                written.chmod(written.parent.stat().st_mode & 0o666)

    def copy_in(self, path: Path) -> None:
        """Another run's file, under the same name."""
        with staged(self.path / path.name, SAVING) as written:
            shutil.copyfile(path, written)

    def remove_unfinished(self) -> None:
        remove_staging(self.path, SAVING)

    def prune(self, finished: bool) -> None:
        """Keep the newest few, and the one that each of them calls the best: any of them may be resumed."""
        every = self.checkpoints()
        kept = every[: 1 if finished else NEWEST_KEPT]
        try:
            steps = [read_description(path).progress.best_step for path in kept]
        except OSError, InputError:
            return  # With one of them damaged, the older ones may be needed.
        kept += [self.file_of(step) for step in steps if step is not None]
        for path in every:
            if path not in kept:
                with contextlib.suppress(OSError):  # Windows refuses while it is being read. Next time, then.
                    path.unlink()


def numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


def find_checkpoint(run: Path, which: str, log: Logger, keep: tuple[str, ...] = ()) -> Checkpoint:
    """The `best` or `last` checkpoint of a run's folder, or the one file that `run` names."""
    if not run.exists():
        raise InputError(f"There is no run or checkpoint at {run}.")
    if not run.is_dir():
        return read_checkpoint(run, keep)
    return RunFolder(run).best(log, keep) if which == "best" else RunFolder(run).newest(log, keep)
