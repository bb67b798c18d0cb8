"""The kernel that gives each sequence of a batch its own loss, where `gpt.loss` gives their sum."""

from distgpt.model.activations import Batch
from distgpt.model.layers import cross_entropy
from distgpt.model.matrix import Floats, Matrix, slice_rows
from distgpt.model.multi_head import sequence_length
from distgpt.model.primitives import real


def sequence_losses(out: Floats, logits: Matrix, batch: Batch) -> None:
    """Overwrite out[sequence] with the cross-entropy summed over its rows. Destroys the logits."""
    start = 0
    while start < batch.rows:
        length = sequence_length(batch, start)
        loss = cross_entropy(slice_rows(logits, start, length), batch.targets[start:])
        out[batch.sequences[start]] = real(loss)
        start += length
