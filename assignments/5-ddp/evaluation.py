"""Score a model on a data set that the ranks share out among themselves."""

import numpy as np

from minitrain import nn
from minitrain.data.batching import micro_batches


def evaluate(logits_of, inputs, labels, comm, micro_batch_size):
    """Return {"loss": …, "accuracy": …} on every rank: the means over all examples, as floats, or NaN if none.

    Every rank has all `inputs` and `labels`. `logits_of(x)` runs the model; call it once in every round.
    """
    sums = np.zeros(2)
    for indices in micro_batches(np.arange(len(labels)), micro_batch_size, comm.rank, comm.size):
        logits = logits_of(inputs[indices])
        if len(indices):
            losses, _ = nn.cross_entropy(logits, labels[indices])
            sums += losses.sum(), np.sum(logits.argmax(axis=1) == labels[indices])
    loss, accuracy = comm.all_reduce(sums) / len(labels) if len(labels) else (np.nan, np.nan)
    return {"loss": float(loss), "accuracy": float(accuracy)}
