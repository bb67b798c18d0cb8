"""A model in the formats of other tools. `rope` is what they call Arcee, so they compute the same logits."""

__lazy_modules__ = ["distgpt.export.hugging_face"]

from pathlib import Path

from distgpt.engine.probe import RELEASED, agree
from distgpt.errors import InputError, ModelChangedError, require_extra
from distgpt.export.hugging_face import write_folder
from distgpt.options import Option
from distgpt.runs.checkpoint import Checkpoint

EXPORTED_ARCHITECTURE = "rope"


def export(checkpoint: Checkpoint, format: str, out: Path) -> list[Path]:
    Option(str, "", choices=("hf", "gguf")).accept("format", format)
    if checkpoint.description.settings.arch != EXPORTED_ARCHITECTURE:
        raise InputError(
            "This model has --arch classic, which has no twin in transformers or llama.cpp. "
            "Train with --arch rope, the default, to export."
        )
    if not agree(checkpoint.description.probe, RELEASED[EXPORTED_ARCHITECTURE]):
        raise ModelChangedError(
            "This run's model code was changed, so transformers and llama.cpp would compute something else. "
            "Use it with distgpt's own commands, or train with the original distgpt/model/ to export."
        )
    if format == "hf":
        return write_folder(checkpoint, out)
    require_extra("gguf", "--format gguf", "gguf")
    from distgpt.export.llama_cpp import write_files

    return write_files(checkpoint, out)
