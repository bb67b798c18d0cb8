"""--init-from: a new run that starts from the weights of another."""

from typing import Any

from distgpt.errors import InputError
from distgpt.model.matrix import Floats, row
from distgpt.model.parameters import Shape, named_matrices
from distgpt.options import flag
from distgpt.runs.checkpoint import Checkpoint, Description

SHAPE = ("arch", "layers", "heads", "width", "context")
TEXT = ("lines", "clean", "holdout")  # Not the encoding: that belongs to the parent's files.


def inherited_settings(parent: Description, typed: dict[str, Any]) -> dict[str, Any]:
    """The typed options, over the parent's shape and text options."""
    stored = vars(parent.settings)
    # Rotary positions have no weights, so that architecture may take another context.
    for name in SHAPE[:-1] if parent.shape.rotary else SHAPE:
        if typed.get(name, stored[name]) != stored[name]:
            raise InputError(
                f"The model of --init-from has {flag(name)} {stored[name]}, which cannot change."
            )
    if typed.get("preset") not in (None, stored["preset"]):
        raise InputError("--init-from gives the shape, so leave --preset out.")
    has_same_files = typed.get("data") == stored["data"]
    return {name: stored[name] for name in (*SHAPE, *TEXT, *["encoding"] * has_same_files)} | typed


def inherit_weights(weights: Floats, shape: Shape, parent: Checkpoint) -> None:
    """Overwrite all that the parent has. New characters keep their drawn rows and columns."""
    new = named_matrices(weights, shape)
    for name, old in named_matrices(parent.state.weights, parent.description.shape).items():
        for i in range(old.rows):
            row(new[name], i)[: old.cols] = row(old, i)
