"""Expert parallelism (Lepikhin et al., 2020): X replicas share out the experts, so each holds 1/X of their weights.

Everywhere else the weights travel, or the gradients. Here the tokens do: one all-to-all takes each to the rank that
has its expert, and another brings the result back. If the load is even, a rank with T tokens of width C sends
(X − 1)/X · k·T·C elements each way in each pass.

An expert's gradient is then complete on the rank that holds it. Only ranks that hold the same experts still have a
sum to make, so the experts are a unit of their own, in a ZeRO stage over those ranks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minitrain.comm import Communicator
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.forward_context import Context
from minitrain.nn.kernels.half import narrow, widen
from minitrain.nn.layer import Layer
from minitrain.parallel.zero_stage import ZeroStage


@dataclass
class _Kept:
    """An object and not a tuple, so that mixed precision does not look inside and widen the experts' caches."""

    counts: Array
    by_source: list[Cache]


class ExpertParallel(Layer):
    """Takes the place of a mixture's `Experts`. `own` runs this rank's E/X of them. Both passes are collective."""

    uses_ring = True  # The mixture has sorted each block's rows apart already.

    def __init__(self, own: ZeroStage, group: Communicator) -> None:
        self.own = own
        self.group = group

    def forward(self, x: Any, context: Context) -> tuple[Array, Cache]:
        """The rows are sorted by expert, and so by rank. First the ranks learn how many rows each expert will get."""
        rows, counts = x
        counts = counts.reshape(self.group.size, -1)
        arriving = self.group.all_to_all(counts)
        # Each source's rows are a micro-batch of their own, as they would be on one process: so the bits are too.
        ys, caches = [], []
        for source_rows, source_counts in zip(self.to_experts(_by_rank(rows, counts)), arriving, strict=True):
            routed: Any = source_rows, source_counts
            y, cache = self.own.forward(routed, context)
            ys.append(y)
            caches.append(cache)
        return self.to_sources(ys), _Kept(counts, caches)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """The gradients take the same way there and back. The sources add to dW in ascending order."""
        dys = self.to_experts(_by_rank(dy, cache.counts))
        return self.to_sources([self.own.backward(*each) for each in zip(dys, cache.by_source, strict=True)])

    def to_experts(self, pieces: list[Array]) -> list[Array]:
        """Send pieces[r] to rank r, at the run's precision, and return the rows that came from each rank."""
        return self.group.all_to_all_unequal([narrow(piece, self.own.unit.dtype) for piece in pieces])

    def to_sources(self, results: list[Any]) -> Array:
        """Send every result back to its source, where they are in the order of the rows again."""
        return widen(np.concatenate(self.group.all_to_all_unequal(results)))


def _by_rank(rows: Array, counts: Array) -> list[Array]:
    return np.split(rows, np.cumsum(counts.sum(axis=1))[:-1])
