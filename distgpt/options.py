"""How an option is declared: once, as a field of a dataclass. Its flag, help and checks come from there."""

__lazy_modules__ = ["difflib", "subprocess"]

import dataclasses
import difflib
import math
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from distgpt.errors import InputError

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
STDIN = "-"  # in place of a path


type AnyPath = str | os.PathLike[str]


def duration(text: str) -> float:
    """The seconds in a text such as 90, 45s, 10m or 1h30m."""
    if not re.fullmatch(r"(\d*\.?\d+[dhms])+|\d*\.?\d+", text):
        raise ValueError(text)
    return sum(float(number) * UNITS[unit or "s"] for number, unit in re.findall(r"([\d.]+)(\w?)", text))


def paths(text: str) -> str:
    """The kind of an option that takes several files or folders."""
    return text if text == STDIN else os.path.abspath(os.path.expanduser(text))


@dataclasses.dataclass(frozen=True)
class Option:
    kind: Any  # bool, int, float, str, duration or paths
    help: str
    group: str = ""
    low: float = 0
    high: float = 10**15
    choices: tuple[str, ...] = ()
    optional: bool = False  # whether None is a value

    def accept(self, name: str, value: Any) -> Any:
        """The value in its stored form, from a command line, a Python caller or a checkpoint."""
        if value is None and self.optional:
            return None
        try:
            return self._converted(value)
        except TypeError, ValueError, OverflowError:
            hint = suggestion(value, self.choices) if isinstance(value, str) else ""
            raise InputError(f"{flag(name)} must be {self.expected()}, not {value!r:.60}.{hint}") from None

    def _converted(self, value: Any) -> Any:
        if self.kind is paths:
            return tuple(
                paths(os.fspath(one)) for one in (value if isinstance(value, list | tuple) else [value])
            )
        if self.kind in (bool, str):
            if not isinstance(value, self.kind) or (self.choices and value not in self.choices):
                raise ValueError
            return value
        number = self.kind(value) if isinstance(value, str) else value
        if isinstance(number, bool) or not (math.isfinite(number) and self.low <= number <= self.high):
            raise ValueError
        if self.kind is int and number != int(number):
            raise ValueError
        return int(number) if self.kind is int else float(number)

    def expected(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.kind in (int, float):
            low, high = (f"{end:,}" if self.kind is int else f"{end:g}" for end in (self.low, self.high))
            noun = "a whole number" if self.kind is int else "a number"
            return f"{noun} of at least {low}" if self.high == Option.high else f"{noun} from {low} to {high}"
        return {
            bool: "true or false",
            str: "text",
            paths: "paths",
            duration: "a time such as 30s, 10m or 8h",
        }[self.kind]


def option(kind: Any, help: str, default: Any = dataclasses.MISSING, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(kind, help, **details)})


def options_of(owner: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(owner)}


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of an error message: the known word that is most like the wrong one, if any is."""
    close = difflib.get_close_matches(wrong[:100], list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def accepted(owner: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Some of a dataclass's options, checked and in their stored form."""
    known = options_of(owner)
    if unknown := sorted(values.keys() - known.keys()):
        raise InputError(f"There is no option {unknown[0]!r:.60}.{suggestion(unknown[0], known)}")
    return {name: known[name].accept(name, value) for name, value in values.items()}


def accept_fields(instance: Any) -> None:
    """For the `__post_init__` of a frozen dataclass of options."""
    for name, value in accepted(instance, vars(instance)).items():
        object.__setattr__(instance, name, value)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_words(values: Mapping[str, Any]) -> list[str]:
    """Options as they are typed."""
    words: list[str] = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag(name), *value] if value else []
        elif value is not None:
            text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return words


def with_option(name: str, value: Any) -> str:
    """For messages, as in "with --lr 0.5" or "without --lines"."""
    words = as_words({name: value})
    return f"with {' '.join(words)}" if words and value is not False else f"without {flag(name)}"


class Program:
    """How users start distgpt, for the commands that messages suggest. The command line sets it."""

    words: tuple[str, ...] = ("distgpt",)


def command(*words: object, **values: Any) -> str:
    """A command that can be pasted into this system's shell."""
    every = [*Program.words, *map(str, words), *as_words(values)]
    return subprocess.list2cmdline(every) if os.name == "nt" else shlex.join(every)


def as_path(value: AnyPath, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} must be a path, not {value!r:.60}.")
    return Path(os.path.expanduser(value))
