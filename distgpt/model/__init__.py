"""A GPT in plain Python: loops over flat buffers, a hand-written backward pass, no third-party import.

Start with `gpt.py`. Functions write to their first arguments, and `d_x` is the loss's gradient with
respect to `x`. A matrix of activations has one row for each token, and these columns:

    width        the residual stream, which every block reads and adds to
    3 * width    queries, keys and values side by side; each is `heads` slices of `width / heads`
    4 * width    the MLP's hidden layer
    vocabulary   logits

The compiled engine hands these same functions to Numba, so they keep to what it understands:
numbers, named tuples, and buffers that are only indexed or sliced (no `len`, no negative index).
"""
