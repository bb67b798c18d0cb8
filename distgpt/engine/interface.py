"""The model's functions that an engine offers, and how their arguments become plain numbers."""

from collections.abc import Callable
from typing import Any

from distgpt.model import adam, batch, choice, gpt, parameters, primitives

SCRATCH_FLOATS = 192 * 1024  # for `Arithmetic.scratch`

KERNELS: tuple[Callable[..., Any], ...] = (
    primitives.matmul,
    parameters.initialize,
    batch.spread_starts,
    batch.draw_starts,
    batch.load_windows,
    batch.append_text,
    batch.next_cut,
    gpt.forward,
    gpt.score,
    gpt.backward,
    adam.merge,
    adam.merge_and_update,
    choice.choose,
)


def parameter_types(function: Callable[..., Any]) -> list[Any]:
    return [kind for name, kind in function.__annotations__.items() if name != "return"]


def flattened(kinds: list[Any]) -> list[Any]:
    """The types of the numbers and buffers in arguments of these types, with named tuples spelled out."""
    nested = (flattened(list(k.__annotations__.values())) if hasattr(k, "_fields") else [k] for k in kinds)
    return [kind for group in nested for kind in group]
