"""Writing a result so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distgpt import files
from distgpt.errors import InputError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """`files.staged` for an --out, with errors for the user. The caller checks what it replaces."""
    try:
        target = target.resolve()  # A link stays a link.
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.staged(target) as written:
            yield written
    except OSError as error:
        cause = "a file is in its way" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"Cannot write {target}: {cause}. Use another --out.") from None
