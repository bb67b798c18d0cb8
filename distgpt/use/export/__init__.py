"""A model in the formats of other tools. `rope` is what they call Arcee, so they compute the same logits."""

__lazy_modules__ = ["distgpt.use.export.hugging_face"]

from pathlib import Path

from distgpt.errors import InputError
from distgpt.options import Option
from distgpt.runs.checkpoint import Checkpoint
from distgpt.use.arguments import require_extra
from distgpt.use.export.hugging_face import write_folder


def export(checkpoint: Checkpoint, format: str, out: Path) -> list[Path]:
    Option(str, "", choices=("hf", "gguf")).accept("format", format)
    if not checkpoint.description.shape.rotary:
        raise InputError(
            "This model has --arch classic, which has no twin in transformers or llama.cpp. "
            "Train with --arch rope, the default, to export."
        )
    if format == "hf":
        return write_folder(checkpoint, out)
    require_extra("gguf", "--format gguf", "gguf")
    from distgpt.use.export.llama_cpp import write_files

    return write_files(checkpoint, out)
