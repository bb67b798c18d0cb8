"""Two ways to run the one model: in the bare interpreter, or compiled by Numba.

    engines.py          the choice between them
    kernels.py          the functions that they run
    target.py           which instructions this CPU multiplies with
    compiled.py         loads the machine code and calls it
    prepacking.py       the kernel that packs a matrix ahead of its products
    packed_weights.py   does that to all weights, once a step
    assistants.py       threads that help to decode one sequence
    probe.py            what the model computes on a fixed input, for checkpoints to record
    gradient_check.py   `distgpt check`

Only the process that compiles, once for each machine, imports the rest:

    build.py            from Python to an object file
    dialect.py          teaches Numba the model's buffers and primitives
    diagnosis.py        says why compiling failed
    matmul/             the fast matrix product
"""
