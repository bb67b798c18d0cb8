"""Compile the model for one CPU, into an object file that loads without Numba.

Numba translates each function to LLVM. The tiles are linked in, and LLVM optimises the whole once.
This changes Numba's and LLVM's global settings, so it runs as a process of its own:

    python -m distgpt.engine.build TARGET... > OBJECT
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, get_args, get_origin

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import codegen
from numba.extending import overload, register_jitable

from distgpt.engine import assistants, prepacking
from distgpt.engine.compiled import DIAGNOSED, target_machine
from distgpt.engine.diagnosis import diagnose, require_no_interpreter
from distgpt.engine.dialect import EXACT, IN_ORDER, OPTIONS
from distgpt.engine.kernels import (
    KERNELS,
    SAME_ON_EVERY_CPU,
    SCRATCH_FLOATS,
    Kernel,
    dependencies,
    flattened,
    is_named_tuple,
    item_format,
    parameter_types,
)
from distgpt.engine.matmul import blocking, instructions, one_row, packing
from distgpt.engine.matmul.vectors import I8, I32, I64, VOID, Code
from distgpt.engine.target import Target
from distgpt.model import primitives
from distgpt.system import linux

REPLACED: dict[Kernel, Kernel] = {
    primitives.matmul: blocking.matmul,
    prepacking.prepack: blocking.prepack,
    assistants.assist: one_row.assist,
}
SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
ITEMS = {"f": types.float32, "q": types.int64, "H": types.uint16}

# Rows are short, so what is left of one after its whole vectors goes four at a time, and not singly.
SHORT_ROWS = "-epilogue-vectorization-force-VF=4"


class Translation(codegen.JITCodeLibrary):
    """Keeps Numba's LLVM code for each function. Numba would link and compile it too, doubling the time."""

    all_modules: ClassVar[list[str]] = []

    def add_ir_module(self, ir_module: Any) -> None:
        self.all_modules.append(str(ir_module))

    def finalize(self) -> None:
        self._finalized = True


def numba_type(kind: Any) -> Any:
    """A buffer, and a list of named tuples, become pointers."""
    if is_named_tuple(kind):
        return types.BaseTuple.from_types([numba_type(field) for field in parameter_types(kind)], kind)
    if get_origin(kind) is list:
        return types.CPointer(numba_type(get_args(kind)[0]))
    return SCALARS.get(kind) or types.CPointer(ITEMS[item_format(kind) or ""])


def options_for(function: Kernel) -> dict[str, Any]:
    if function is one_row.multiply:  # It is inlined once for each kind of thread, and both must add alike.
        return IN_ORDER
    return EXACT if function in SAME_ON_EVERY_CPU else OPTIONS


def register_functions(target: Target, kernels: Sequence[Kernel]) -> None:
    """Let compiled code call all that the kernels use, with the fast `matmul` in place of the plain one."""
    assert packing.SCRATCH_BYTES <= 4 * SCRATCH_FLOATS
    packing.LAYOUT = instructions.layout_of(target)
    for function in dependencies([*kernels, *REPLACED.values()])[0]:
        if function.__module__ != primitives.__name__:  # `dialect.py` replaces those.
            register_jitable(**options_for(function))(function)
    overload(primitives.matmul, jit_options=OPTIONS, strict=False)(lambda *_: blocking.matmul)


def translate(kernel: Callable[..., Any], entries: Any, is_x86: bool) -> None:
    """Have Numba translate a kernel. Adds to `entries` a way in from outside, under the kernel's name."""
    signature = tuple(numba_type(kind) for kind in parameter_types(kernel))
    body = REPLACED.get(kernel, kernel)
    compiled = numba.njit(signature, **options_for(kernel))(body)
    write_entry(entries, kernel, compiled.overloads[signature].fndesc.mangled_name, is_x86)


def write_entry(module: Any, kernel: Callable[..., Any], compiled_name: str, is_x86: bool) -> None:
    """status = entry(result, arguments), where each flattened argument takes eight bytes."""
    pointer = I8.as_pointer()
    function = ir.Function(module, ir.FunctionType(I32, [pointer, pointer]), f"distgpt_{kernel.__name__}")
    code, (result, slots) = Code(function.append_basic_block()), function.args
    kinds = [
        {int: I64, float: ir.DoubleType(), bool: I8}.get(k, pointer)
        for k in flattened(parameter_types(kernel))
    ]
    arguments = [
        code.load(code.bitcast(code.gep(slots, [I64(8 * i)]), k.as_pointer())) for i, k in enumerate(kinds)
    ]

    if is_x86:  # Flush denormal numbers to zero meanwhile: each would cost as much as a hundred others.
        before = code.variable(I32(0))
        code.instruction("llvm.x86.sse.stmxcsr", VOID, before)
        code.instruction(
            "llvm.x86.sse.ldmxcsr", VOID, code.variable(code.or_(code.load(before), I32(0x8040)))
        )
    exception = code.variable(pointer(None))
    status = code.instruction(compiled_name, I32, result, exception, *arguments)  # Numba's calling convention
    if is_x86:
        code.instruction("llvm.x86.sse.ldmxcsr", VOID, before)
    code.ret(status)


def build(target: Target, kernels: Sequence[Callable[..., Any]] = KERNELS) -> bytes:
    codegen.JITCPUCodegen._library_class = Translation
    codegen.JITCPUCodegen.set_env = lambda *_: None  # It would write into the code that is not there.
    register_functions(target, kernels)
    machine = target_machine(target)
    own = ir.Module()
    own.triple, own.data_layout = machine.triple, str(machine.target_data)
    instructions.define_functions(own, target)
    for kernel in kernels:
        translate(kernel, own, machine.triple.startswith("x86"))

    module = llvm.parse_assembly(str(own))
    for text in Translation.all_modules:
        module.link_in(llvm.parse_assembly(text))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and not value.name.startswith(("distgpt_", "llvm.")):
            value.linkage = "internal"  # So that LLVM may inline it, or drop it.
    module.verify()

    if target.fp32 == "AVX-512":
        llvm.set_option("distgpt", SHORT_ROWS)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    require_no_interpreter([f.name for f in module.functions if f.is_declaration])
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    linux.die_with_parent()
    try:
        sys.stdout.buffer.write(build(Target(*sys.argv[1:])))
    except Exception as error:
        sys.stdout.buffer.write(diagnose(error).encode())
        sys.exit(DIAGNOSED)
