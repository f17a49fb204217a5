"""Which examples each step trains on, and which rank takes which of them."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from minitrain.randomness import generator

Indices = NDArray[np.int64]


def steps_per_epoch(examples: int, batch_size: int, drop_last: bool) -> int:
    """The last, partial batch is a step unless it is dropped."""
    return examples // batch_size if drop_last else -(-examples // batch_size)


@lru_cache(maxsize=1)
def epoch_order(examples: int, epoch: int, seed: int, shuffle: bool) -> Indices:
    """A permutation that is new in every epoch and the same on every rank."""
    return generator("order", seed, epoch).permutation(examples) if shuffle else np.arange(examples)


def global_batch(
    step: int, examples: int, batch_size: int, *, seed: int = 0, shuffle: bool = True, drop_last: bool = False
) -> Indices:
    """The examples of step 1, 2, …. The step number is thus the whole position in the data."""
    epoch, batch = divmod(step - 1, steps_per_epoch(examples, batch_size, drop_last))
    return epoch_order(examples, epoch, seed, shuffle)[batch * batch_size : (batch + 1) * batch_size]


def micro_batches(
    batch: Indices, micro_batch_size: int, rank: int, size: int, model_parallel_size: int = 1
) -> list[Indices]:
    """This rank's examples in each round: cut the batch in order, and deal the pieces out like cards.

    Micro-batch k goes to replica k mod R, where R = size / model_parallel_size; a replica is that many
    consecutive ranks, which all get the same examples. Every rank gets the same number of rounds, since
    each round has collectives, so the last round may be short or empty.
    """
    if model_parallel_size < 1 or size % model_parallel_size:
        raise ValueError(f"{size} ranks do not divide into model-parallel groups of {model_parallel_size}")
    replica, replicas = rank // model_parallel_size, size // model_parallel_size
    rounds = range(0, len(batch), replicas * micro_batch_size)
    return [batch[start + replica * micro_batch_size :][:micro_batch_size] for start in rounds]
