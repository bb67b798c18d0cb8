"""One checkpoint: a safetensors file that holds all that a resume needs. See docs/checkpoint-format.md.

A file may come from anywhere. So it is only ever parsed as JSON and floats, and its claims are
checked against its size before anything is allocated.
"""

import ctypes
import dataclasses
import hashlib
import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors

from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import Engine
from distgpt.engine.probe import RELEASED, agree, interpreted_probe, probe
from distgpt.errors import InputError, ModelChangedError
from distgpt.model.parameters import Shape, each_parameter, parameter_count
from distgpt.optim.adam import State
from distgpt.optim.schedule import Progress
from distgpt.options import Option, command
from distgpt.settings import Settings

FORMAT = 3
READABLE = (1, 2, 3)  # What an earlier format lacks has a default.
PLAIN_TEXT = {"raw": True, "separator": ""}  # how runs that began in format 1 or 2 read every file
KEY = "distgpt"
LARGEST_HEADER = 16 << 20
CHUNK = 1 << 20
MOMENTS = {"adam.mean": "first_moment", "adam.square": "second_moment"}  # by their stored names


class DamagedCheckpointError(InputError):
    """The file is not what was written: it is cut short, or changed, or never was a checkpoint."""


@dataclass(frozen=True)
class Parent:
    """Of a run that began with --init-from."""

    competes: bool  # It has trained on none of the scored text, so step 0 can be the best.
    unscored: tuple[tuple[int, int], ...]  # the ranges of held-out characters that it has trained on


@dataclass(frozen=True)
class Description:
    """All of a checkpoint but its tensors."""

    settings: Settings
    typed: tuple[str, ...]  # the settings that the user gave
    vocabulary: Vocabulary
    fingerprint: str  # of the text
    progress: Progress
    choice: tuple[str, ...] = ()  # lines that say which settings were chosen for the user, and why
    first_format: int = FORMAT  # when the run began. It keeps that release's split and windows.
    files: str | None = None  # which files of its folders the run began with, as in `Corpus`
    short_documents: bool = False
    parent: Parent | None = None
    probe: tuple[float, ...] = ()  # what the model's code computes: see `engine/probe.py`
    token_length: float = 1.0  # the mean over the training text, in characters

    @property
    def shape(self) -> Shape:
        return self.settings.shape(len(self.vocabulary))

    @property
    def guessing_loss(self) -> float:
        """Of a model that finds all tokens equally likely, in nats a character."""
        return math.log(len(self.vocabulary)) / self.token_length

    @property
    def starts_at_bos(self) -> bool:
        """Whether a sample is a whole document. A model of long ones has hardly seen <BOS> or <EOS>."""
        return self.settings.lines or self.short_documents


@dataclass(frozen=True)
class Checkpoint:
    """A file that was read, and found whole."""

    path: Path
    description: Description
    weights_sha256: str
    state: State  # with empty buffers for what was not asked for


def layout(shape: Shape) -> Iterator[tuple[str, str, int, list[int]]]:
    """Each tensor's name, the field of `State` that it belongs to, its start there, and its shape."""
    start = 0
    for name, parameter in each_parameter(shape):
        if count := math.prod(size := parameter.size(shape)):
            yield name, "weights", start, list(size)
            start += count
    for name, field in MOMENTS.items():
        yield name, field, 0, [start]


def _checksum(stored: dict[str, Any], digests: list[str]) -> str:
    return hashlib.sha256(json.dumps([stored, digests], sort_keys=True).encode()).hexdigest()


def write_checkpoint(path: Path, description: Description, state: State) -> None:
    """Raises OSError if it cannot. The caller gives the file its real name afterwards."""
    stored = dataclasses.asdict(description) | {
        "format": FORMAT,
        "vocabulary": description.vocabulary.stored(),
    }
    stored["tensors"] = [name for name, *_ in layout(description.shape)]
    stored["sha256"] = _checksum(stored, [hashlib.sha256(buffer).hexdigest() for buffer in state])
    tensors = {}
    for name, field, start, shape in layout(description.shape):
        address = ctypes.addressof(ctypes.c_char.from_buffer(getattr(state, field), 4 * start))
        tensors[name] = safetensors.TensorSpec(
            dtype="float32", shape=shape, data_ptr=address, data_len=4 * math.prod(shape)
        )
    try:
        safetensors.serialize_file(tensors, path, metadata={KEY: json.dumps(stored)})
    except safetensors.SafetensorError as error:
        raise OSError(0, str(error).rpartition("I/O error: ")[2].partition(" (os error")[0]) from None


def read_description(path: Path) -> Description:
    """From the header alone: quick, but not checked against the checksum."""
    with _open(path) as file:
        description, stored, _ = _read_header(file, path)
    if stored["format"] > FORMAT:
        raise _too_new(path, stored)
    return description


def read_checkpoint(path: Path, keep: tuple[str, ...] = ()) -> Checkpoint:
    """Check the whole file, and return the fields of its `State` that are named in `keep`."""
    with _open(path) as file:
        description, stored, offsets = _read_header(file, path)
        size = 4 * parameter_count(description.shape)
        buffers = {field: memoryview(bytearray(size if field in keep else 0)) for field in State._fields}
        digests = {field: hashlib.sha256() for field in State._fields}
        passing = memoryview(bytearray(CHUNK))
        for name, field, start, shape in layout(description.shape):
            file.seek(offsets[name])
            stop = 4 * (start + math.prod(shape))
            for first in range(4 * start, stop, CHUNK):
                chunk = (buffers[field][first:] if field in keep else passing)[: min(CHUNK, stop - first)]
                file.readinto(chunk)  # type: ignore[attr-defined]
                digests[field].update(chunk)
    claimed, sums = stored.pop("sha256", None), [digest.hexdigest() for digest in digests.values()]
    # One flipped bit can make a format look newer. The checksum tells that from one that really is.
    written = [number for number in READABLE if claimed == _checksum(stored | {"format": number}, sums)]
    if stored["format"] > FORMAT and not written:
        raise _too_new(path, stored)
    if written != [stored["format"]]:
        raise DamagedCheckpointError(f"{path} is damaged: its checksum does not match.")
    state = State(*(buffer.cast("f") for buffer in buffers.values()))
    return Checkpoint(path, description, digests["weights"].hexdigest(), state)


def require_same_model(checkpoint: Checkpoint, engine: Engine) -> None:
    description = checkpoint.description
    if not agree(probe(description.settings.arch, engine), description.probe):
        retraining = (
            f" Or train on from its weights with the new code: {command('--init-from', checkpoint.path)}"
        )
        raise _model_changed(checkpoint.path, "computes something else", retraining)


def _model_changed(path: Path, how: str, other_way: str = "") -> ModelChangedError:
    return ModelChangedError(
        f"The code in distgpt/model/ {how} than the code that {path} was trained with.\n"
        f"Put that code back, for example with git stash, or start a new run.{other_way}"
    )


def _too_new(path: Path, stored: dict[str, Any]) -> InputError:
    return InputError(
        f"{path} has format {stored['format']!r:.20}, from a newer distgpt. Upgrade to read it."
    )


def _open(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise DamagedCheckpointError(f"{path} is not a regular file.")
    return path.open("rb")


def _parent(competes: bool, unscored: list[list[int]]) -> Parent:
    return Parent(bool(competes), tuple((int(start), int(stop)) for start, stop in unscored))


def _read_header(file: BinaryIO, path: Path) -> tuple[Description, dict[str, Any], dict[str, int]]:
    """The description, its stored form, and where in the file each tensor starts."""
    try:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length) if length <= LARGEST_HEADER else b"")
        stored = json.loads(header.pop("__metadata__")[KEY])
        is_newer = stored["format"] > FORMAT
    except struct.error, ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise DamagedCheckpointError(
            f"{path} is not a distgpt checkpoint, or its header is damaged."
        ) from None
    description = None
    try:
        first_format = int(stored.get("first_format", stored["format"]))
        description = Description(
            Settings(**{"tokens": "chars"} | stored["settings"] | (PLAIN_TEXT if first_format < 3 else {})),
            tuple(map(str, stored["typed"])),
            Vocabulary.from_stored(stored["vocabulary"]),
            str(stored["fingerprint"]),
            Progress(**stored["progress"]),
            tuple(map(str, stored.get("choice", ()))),
            first_format,
            None if stored.get("files") is None else str(stored["files"]),
            bool(stored.get("short_documents")),
            _parent(**stored["parent"]) if stored.get("parent") else None,
            tuple(map(float, stored.get("probe") or RELEASED[stored["settings"]["arch"]])),
            Option(float, "", low=0.01).accept("token_length", stored.get("token_length", 1)),
        )
        size, expected = os.fstat(file.fileno()).st_size, 8 + length + 12 * parameter_count(description.shape)
        if size != expected:
            raise InputError(f"it has {size:,} bytes, and its model needs {expected:,}.")
        offsets = {}
        tensors = list(layout(description.shape))
        # A parameter may have been renamed in the code since, so the file's own names go by their order.
        stored_names = stored.get("tensors") or [name for name, *_ in tensors]
        for (name, _, _, shape), stored_name in zip(tensors, stored_names, strict=True):
            entry = header[stored_name]
            first, stop = (8 + length + offset for offset in entry["data_offsets"])
            fits = type(first) is int and 0 < first == stop - 4 * math.prod(shape) and stop <= size
            if not fits or (entry["dtype"], entry["shape"]) != ("F32", shape):
                raise InputError(f"its tensor {name} does not fit its model.")
            offsets[name] = first
    except (InputError, ValueError, LookupError, TypeError, OverflowError) as error:
        if is_newer:
            raise _too_new(path, stored) from None
        if description and not agree(description.probe, interpreted_probe(description.settings.arch)):
            raise _model_changed(path, "has other parameters") from None
        cause = error if isinstance(error, InputError) else "its description is incomplete."
        raise DamagedCheckpointError(f"{path} is damaged: {cause}") from None
    return description, stored, offsets
