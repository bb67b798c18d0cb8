"""A run's folder: naming, finding, saving and pruning its checkpoints."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from distgpt.errors import InputError
from distgpt.files import replace_durably
from distgpt.model.adam import State
from distgpt.runs.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    Description,
    read_checkpoint,
    read_description,
    write_checkpoint,
)

NEWEST_KEPT = 3
DAMAGED = ".damaged"

Tell = Callable[[str], None]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self.log = path / "train.log"
        self.unfinished = path / ".saving"
        self.heartbeat = path / ".owner"
        self.lock = path / ".lock"

    def file_of(self, step: int) -> Path:
        return self.path / f"step-{step:08}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in self.path.glob("step-*"))
        return [self.path / name[0] for name in sorted(filter(None, names), key=lambda name: -int(name[1]))]

    def holds_a_run(self) -> bool:
        """Even a ruined one, which a fresh start must not hide."""
        return any(self.path.glob("*.safetensors*")) or self.metrics.exists()

    def glance(self) -> tuple[Description, float] | None:
        """What the newest readable header says, and when it was written. Quick, but unchecked."""
        for path in self.checkpoints():
            with contextlib.suppress(OSError, InputError):
                return read_description(path), path.stat().st_mtime
        return None

    def newest(self, tell: Tell, keep: tuple[str, ...] = (), set_aside: bool = False) -> Checkpoint:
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
                    tell(f"{cause}{aside} Using {found.path.name}.")
                return found
        raise InputError("\n".join([f"{self.path} holds no good checkpoint.", *map(str, damaged.values())]))

    def best(self, tell: Tell, keep: tuple[str, ...] = ()) -> Checkpoint:
        """The checkpoint with the lowest validation loss: the newest, while there has been no validation."""
        newest = self.newest(tell, keep)
        progress = newest.description.progress
        if progress.best_step is None or progress.best_step == progress.step:
            return newest
        try:
            return read_checkpoint(self.file_of(progress.best_step), keep)
        except FileNotFoundError:
            if not newest.path.exists():  # Both were pruned while we read.
                return self.best(tell, keep)
            tell(f"The best checkpoint, of step {progress.best_step}, is gone. Using {newest.path.name}.")
        except DamagedCheckpointError as error:
            tell(f"{error} Using {newest.path.name}.")
        return newest

    def save(self, description: Description, state: State) -> None:
        """Raises OSError if it cannot, and then leaves the folder as it was."""
        with self._replacing(self.file_of(description.progress.step)) as written:
            write_checkpoint(written, description, state)
            with contextlib.suppress(OSError):  # safetensors makes it private; follow the umask instead.
                written.chmod(self.unfinished.stat().st_mode & 0o666)

    def copy_in(self, path: Path) -> None:
        """Another run's file, under the same name."""
        with self._replacing(self.path / path.name) as written:
            shutil.copyfile(path, written)

    @contextlib.contextmanager
    def _replacing(self, target: Path) -> Iterator[Path]:
        """Where to write what becomes `target` once it is whole."""
        try:
            self.unfinished.mkdir(exist_ok=True)
            yield self.unfinished / "file"
            replace_durably(self.unfinished / "file", target)
        finally:
            self.remove_unfinished()

    def remove_unfinished(self) -> None:
        shutil.rmtree(self.unfinished, ignore_errors=True)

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


def find_checkpoint(run: Path, which: str, tell: Tell, keep: tuple[str, ...] = ()) -> Checkpoint:
    """The `best` or `last` checkpoint of a run's folder, or the one file that `run` names."""
    if not run.exists():
        raise InputError(f"There is no run or checkpoint at {run}.")
    if not run.is_dir():
        return read_checkpoint(run, keep)
    return RunFolder(run).best(tell, keep) if which == "best" else RunFolder(run).newest(tell, keep)
