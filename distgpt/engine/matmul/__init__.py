"""The fast matrix product, which replaces `model.primitives.matmul` in compiled code.

blocking.py      the loop nest, over blocks that fit the caches
packing.py       rounds a block to the precision, and lays it out for the micro-kernel
microkernel.py   multiplies one tile (`tile.py`) with `avx512.py` or `amx.py`
blas.py          stands in for all that on other CPUs
vectors.py       helpers for writing vector instructions in LLVM
"""
