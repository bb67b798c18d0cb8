"""Writing a result so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distgpt.errors import InputError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Where to write a file or a folder that then becomes `target`. The caller checks what it replaces."""
    try:
        target = target.resolve()  # A link stays a link.
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=target.parent) as folder:
            written = Path(folder, target.name)
            yield written
            if written.is_dir() and target.is_dir():  # It may be a shell's current folder, so it must stay.
                for file in written.iterdir():
                    os.replace(file, target / file.name)
            else:
                os.replace(written, target)
    except OSError as error:
        cause = "a file is in its way" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"Cannot write {target}: {cause}. Use another --out.") from None
