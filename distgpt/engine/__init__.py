"""Two ways to run the one model: in the bare interpreter, or compiled by Numba.

    engines.py    the choice between them, and the functions that callers may use
    target.py     which instructions this CPU multiplies with
    compiled.py   loads the machine code and calls it

Only the process that compiles, once for each machine, imports the rest:

    build.py      from Python to an object file
    dialect.py    teaches Numba the model's buffers and primitives
    matmul.py     the fast product's loop nest
    packing.py    its rounding and reordering of factors
    tiles.py      its innermost instructions
    vectors.py    a little language for writing those two in LLVM
"""
