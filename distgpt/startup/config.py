"""--config: the options of training, from a TOML file."""

__lazy_modules__ = ["tomllib"]

import tomllib
from pathlib import Path
from typing import Any

from distgpt.errors import InputError
from distgpt.options import Option, as_path, flag, options_of, suggestion
from distgpt.settings import Settings

MAX_BYTES = 1 << 20
PLACES = ("run", "resume", "init_from")
COMMAND_LINE_ONLY = ("config", "dry_run")


def read_config(path: Path) -> dict[str, Any]:
    """The file's options, checked, by their names in Python. A key is a flag's name, with - or _ inside."""
    options: dict[str, Any] = {}
    for key, value in _parsed(path).items():
        name = key.replace("-", "_")
        try:
            if name in options:
                raise InputError(f"{flag(name)} is given twice.")
            options[name] = _accepted(key, name, value)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return options


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read --config {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"--config {path} is over 1 MB, so it cannot be a file of options.")
    # PowerShell's > writes UTF-16, and Notepad may begin UTF-8 with a byte order mark.
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return tomllib.loads(content.decode(encoding))
    except UnicodeDecodeError:
        raise InputError(f"--config {path} is not text in UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--config {path} is not valid TOML: {error}.\n"
            """Write one option a line, and quote text: steps = 500, time = "10m", data = 'C:\\books'."""
        ) from None


def _accepted(key: str, name: str, value: Any) -> Any:
    known = options_of(Settings) | {"tensorboard": Option(bool, "")}
    if isinstance(value, dict):
        raise InputError(f"Options go at the top of the file, with no table such as [{key:.60}].")
    if name in known:
        return known[name].accept(name, value)
    if name in PLACES:
        return value if name == "resume" and isinstance(value, bool) else as_path(value, flag(name))
    if name in COMMAND_LINE_ONLY:
        raise InputError(f"{flag(name)} can be given only on the command line.")
    spelled = [other if "_" in key else other.replace("_", "-") for other in (*known, *PLACES)]
    raise InputError(f"There is no option {key!r:.60}.{suggestion(key.lower(), spelled)}")
