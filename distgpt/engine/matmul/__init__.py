"""The fast matrix product, which replaces `model.primitives.matmul` in compiled code.

    blocking.py       the loop nest, over blocks that fit the caches
    one_row.py        the product of a single row, which threads can share
    packing.py        turns a block of a factor into a panel, by calling the next two
    rounding.py       rounds numbers to 16 or 8 bits, several to a lane
    panels.py         the layout of a panel
    tile.py           the micro-kernel, for any vector width and any dot-product instruction
    path.py           what that needs to know of an instruction
    x86.py, arm.py    those instructions
    amx.py            the micro-kernel for Intel's tile registers
    instructions.py   picks among them for a CPU
    vectors.py        helpers for writing vector instructions in LLVM

The first three are Python that Numba compiles. The others are Python that writes LLVM code.
"""
