"""A GPT in plain Python: loops over flat buffers, a hand-written backward pass, no third-party import.

Start with `gpt.py`. A function writes to its first arguments, `f_backward` stands beside `f`, and `d_x` is
the loss's gradient with respect to `x`. A matrix of activations has one row for each token.

The compiled engine hands these same functions to Numba. docs/changing-the-model.md says what it accepts.
"""
