"""The checkpoint file: that old ones stay readable, and that bad ones are refused."""

import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import pytest
import safetensors
from processes import flip_bit, posix, status
from support import TINY, as_json, distgpt, metrics_of

from distgpt.errors import InputError
from distgpt.optim.adam import State
from distgpt.runs.checkpoint import KEY, DamagedCheckpointError, read_checkpoint

# Never make these again: users hold such files. A new format gets a folder of its own.
FORMAT_1 = Path(__file__).parent / "format-1"
FORMAT_2 = Path(__file__).parent / "format-2"
FORMAT_3 = Path(__file__).parent / "format-3"
STORED = FORMAT_1 / "run" / "step-00000020.safetensors"


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copyfile(STORED, tmp_path / "copy.safetensors"))


def edit(path, change):
    """Rewrite the header, as `change(header, description)` leaves it."""
    whole = path.read_bytes()
    end = 8 + struct.unpack("<Q", whole[:8])[0]
    header = json.loads(whole[8:end])
    stored = json.loads(header["__metadata__"][KEY])
    change(header, stored)
    text = json.dumps(header | {"__metadata__": {KEY: json.dumps(stored)}}).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + whole[end:])


def test_a_run_of_format_1_opens_samples_and_resumes(tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    found = status(run)
    assert (found["state"], found["step"]) == ("stopped", 20)
    assert found["weights_sha256"] == "0c2a1ef22760c38cc69d43b3ea09f9151902de266ee521eede2201a7f049f105"
    greedy = as_json("sample", run, "--temperature", 0, "--count", 1, "--length", 6)
    assert greedy["samples"] == ["xo as "]
    distgpt("--resume", run, "--data", FORMAT_1 / "sentences.txt")
    assert [record["step"] for record in metrics_of(run)] == [1, 10, 20, 30]
    kept = {"windows": "random", "beta1": 0.9, "first_context": 0, "embedding_rate": 10}
    assert kept.items() <= status(run)["settings"].items()
    assert metrics_of(run)[-1]["val_loss"] == pytest.approx(3.1421, abs=0.01)  # CPUs round differently.


def test_a_run_of_format_2_opens_and_resumes(tmp_path):
    run = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    found = status(run)
    assert (found["state"], found["step"], found["choice"][0][:7]) == ("stopped", 20, "Chosen:")
    assert (found["settings"]["first_context"], found["settings"]["beta1"]) == (2, 0.8)
    assert found["weights_sha256"] == "dec5109f2c428577b317bf388d5cff962f1953b1b9360bebc8d621cbfb9444b3"
    distgpt("--resume", run, "--data", FORMAT_1 / "sentences.txt")
    assert metrics_of(run)[-1]["val_loss"] == pytest.approx(3.1988, abs=0.01)


def test_a_run_of_format_3_in_sub_words_opens_scores_and_resumes(tmp_path):
    run, text = shutil.copytree(FORMAT_3 / "run", tmp_path / "run"), FORMAT_1 / "sentences.txt"
    found = status(run)
    assert {"tokens": 300, "negatives": 64, "embedding_decay": 0.1}.items() <= found["settings"].items()
    assert found["weights_sha256"] == "4848e26721c9653412b9c3db75242fda79ef862274cc365d19a3b5c28511bb1d"
    assert as_json("eval", run, "--data", text)["loss"] == pytest.approx(3.51326, abs=1e-4)
    distgpt("--resume", run, "--data", text)
    assert metrics_of(run)[-1]["val_loss"] == pytest.approx(3.8103, abs=0.01)


def test_it_is_plain_safetensors():
    tensors = dict(safetensors.deserialize(STORED.read_bytes()))
    assert tensors["blocks.0.qkv"]["shape"] == [4, 12]
    assert bytes(tensors["adam.mean"]["data"]) == bytes(
        read_checkpoint(STORED, ("first_moment",)).state.first_moment
    )


def test_no_flipped_bit_goes_unnoticed_or_passes_for_another_fault(path):
    def content():
        found = read_checkpoint(path, State._fields)
        return found.description, [bytes(part) for part in found.state]

    whole, original = path.read_bytes(), content()
    version = whole.index(b'format\\": 1') + 10
    flips = [(place, place % 8) for place in range(0, len(whole), 3)] + [(version, bit) for bit in range(8)]
    for place, bit in flips:
        flip_bit(path, place, bit)
        try:
            assert content() == original  # As in \u00e3 and \u00E3
        except DamagedCheckpointError:
            continue
        finally:
            flip_bit(path, place, bit)


def test_cut_short_anywhere(path):
    for size in (*range(path.stat().st_size - 1, 9, -499), 8, 7, 0):
        os.truncate(path, size)
        with pytest.raises(DamagedCheckpointError):
            read_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, stored: stored.update(format=4, sha256="other"), "newer distgpt"),
        (lambda _, stored: stored.update(format=4, settings=None), "newer distgpt"),
        (lambda _, stored: stored["settings"].update(width=10**12), "--width must be"),
        (lambda _, stored: stored["settings"].update(width=16384, layers=256), "its model needs"),
        (lambda _, stored: stored["progress"].update(step=-1), "step cannot be"),
        (lambda _, stored: stored["progress"].update(step=21), "checksum"),
        (lambda _, stored: stored.update(vocabulary=7), "neither a list"),
        (lambda _, stored: stored.update(typed=7), "incomplete"),
        (lambda _, stored: stored.update(token_length=0), "token-length must be"),
        (lambda header, _: header["head"].update(data_offsets=[0, 2**60]), "head does not fit"),
    ],
)
def test_absurd_claims_are_refused(path, change, message):
    edit(path, change)
    with pytest.raises(InputError, match=message):
        read_checkpoint(path, State._fields)


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_other_programs_files_are_refused_and_never_executed(path, tmp_path):
    foreign = b'{"w":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}'
    headers = [struct.pack("<Q", len(text)) + text for text in (foreign, b"[" * 10**6)]
    for content in (*headers, b"\xff" * 99, pickle.dumps(Trap(tmp_path / "sprung"))):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a distgpt checkpoint"):
            read_checkpoint(path)
    for words in (["sample", path], ["--resume", path, "--run", tmp_path / "new"]):
        assert "not a distgpt checkpoint" in distgpt(*words, status=2).stderr
    assert not (tmp_path / "sprung").exists()


@posix
def test_a_named_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in distgpt("status", tmp_path / "pipe", status=2).stderr


def test_stored_names_do_not_follow_a_rename_in_the_code(sentences, tmp_path):
    distgpt("--data", sentences, *TINY, "--steps", 1, "--workers", 1, "--run", tmp_path)
    found = []
    for path in (next(tmp_path.glob("*.safetensors")), FORMAT_2 / "run" / STORED.name):
        copy = Path(shutil.copyfile(path, tmp_path / "copy"))
        edit(
            copy,
            lambda header, stored: found.append([header, stored, stored["settings"], stored["progress"]]),
        )
    assert all(released.keys() <= ours.keys() for ours, released in zip(*found, strict=True))
