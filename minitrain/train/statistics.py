"""Losses, metrics and batch statistics, added up in micro-batch order so that N does not matter."""

from collections.abc import Callable

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array

Metric = Callable[[Array, Array], Array]


def accuracy(outputs: Array, targets: Array) -> Array:
    """Whether each example's largest output is at its label; NaN where the targets are no labels."""
    if targets.dtype.kind not in "iu" or outputs.shape[:-1] != targets.shape:
        return np.full(len(outputs), np.nan)
    hits: Array = outputs.argmax(axis=-1) == targets
    return hits if hits.ndim == 1 else hits.reshape(len(hits), -1).mean(axis=1)


def gather_in_order(rows: Array, comm: Communicator) -> Array:
    """From one row a round on each rank to one row a micro-batch: k = round·N + rank."""
    by_rank = comm.all_gather(rows[None])
    return by_rank.swapaxes(0, 1).reshape(-1, rows.shape[1])


def ordered_sum(rows: Array) -> Array:
    """((row₀ + row₁) + row₂) + …, an order that `sum` does not promise."""
    total: Array = np.add.accumulate(rows)[-1]
    return total
