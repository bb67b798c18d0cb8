"""The kernels: the functions that an engine runs. What they call is compiled with them, from any file."""

import inspect
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Annotated, Any, get_args, get_origin

from distgpt.data import batches
from distgpt.engine import assistants, losses, prepacking
from distgpt.model import gpt, initialization, primitives, sampled_softmax, sampling
from distgpt.optim import adam, compression

type Kernel = Callable[..., Any]

SCRATCH_FLOATS = 192 * 1024  # for `Arithmetic.scratch`

KERNELS: tuple[Kernel, ...] = (
    primitives.matmul,
    prepacking.prepack,
    assistants.assist,
    initialization.fill_constant,
    initialization.fill_random,
    initialization.attend_to_previous_token,
    batches.golden_ratio_starts,
    batches.random_starts,
    batches.load_windows,
    batches.append_text,
    batches.load_sequences,
    batches.next_boundary,
    gpt.forward,
    gpt.loss,
    gpt.backward,
    gpt.forward_to_head,
    sampled_softmax.sampled_head,
    gpt.backward_from_head,
    losses.sequence_losses,
    adam.sum_gradients,
    adam.sum_and_update,
    compression.compress,
    compression.decompress,
    compression.sum_matrices,
    sampling.sample_tokens,
)

# Each rank of a cluster updates its own copy of the weights, so these are compiled with no freedom to round.
SAME_ON_EVERY_CPU: tuple[Kernel, ...] = (adam.adam, compression.decompress)


def dependencies(roots: Iterable[Kernel]) -> tuple[list[FunctionType], list[tuple[str, Any]]]:
    """The package's functions that `roots` call, however indirectly, and the constants that they read."""
    functions: list[Any] = list(roots)
    constants = []
    for function in functions:  # It grows as we go.
        names = function.__code__.co_names
        modules = [value for name in names if inspect.ismodule(value := function.__globals__.get(name))]
        for scope in (function.__globals__, *map(vars, modules)):
            for name, value in ((name, scope[name]) for name in names if name in scope):
                if isinstance(value, int | float | tuple):
                    constants.append((name, value))
                elif (
                    inspect.isfunction(value)
                    and value.__module__.startswith("distgpt.")
                    and value not in functions
                ):
                    functions.append(value)
    return functions, constants


def parameter_types(function: Any) -> list[Any]:
    """Also of a named tuple's fields. A declaration in an annotation is no part of the type."""
    kinds = [kind for name, kind in function.__annotations__.items() if name != "return"]
    return [
        get_args(kind)[0] if get_origin(kind) is Annotated and not item_format(kind) else kind
        for kind in kinds
    ]


def item_format(kind: Any) -> str | None:
    """Of a buffer's type. None for any other."""
    note = get_args(kind)[-1] if get_origin(kind) is Annotated else None
    return note if isinstance(note, str) else None


def is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "_fields")


def flattened(kinds: list[Any]) -> list[Any]:
    """The types of the numbers, buffers and lists in arguments of these types, named tuples spelled out."""
    return [
        leaf
        for kind in kinds
        for leaf in (flattened(parameter_types(kind)) if is_named_tuple(kind) else [kind])
    ]


def type_signature(kind: Any) -> Any:
    """All that the compiled code knows of a type, as plain values."""
    if is_named_tuple(kind):
        return dict(zip(kind._fields, map(type_signature, parameter_types(kind)), strict=True))
    return (
        [type_signature(get_args(kind)[0])]
        if get_origin(kind) is list
        else item_format(kind) or kind.__name__
    )
