"""Add one row of numbers per micro-batch, in an order that does not depend on the number of ranks."""

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array


def gather_in_order(rows: Array, comm: Communicator) -> Array:
    """From one row per round on each rank to one row per micro-batch: k = round·N + rank."""
    by_rank = comm.all_gather(rows[None])
    return by_rank.swapaxes(0, 1).reshape(-1, rows.shape[1])


def ordered_sum(rows: Array) -> Array:
    """((row₀ + row₁) + row₂) + …, an order that `sum` does not promise."""
    total: Array = np.add.accumulate(rows)[-1]
    return total
