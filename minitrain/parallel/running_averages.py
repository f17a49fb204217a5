"""Running statistics, such as BatchNorm's, moved once per step by the mean over all ranks' micro-batches."""

import numpy as np

from minitrain.comm import Communicator
from minitrain.comm.row_sums import gather_in_order, ordered_sum
from minitrain.errors import UsageError
from minitrain.nn.arrays import Array
from minitrain.nn.parameter import RunningAverage


def require_one_use(buffer: RunningAverage, uses: int) -> None:
    if uses > 1 and not buffer.frozen:
        raise UsageError(
            f"the layer that holds {buffer.name} is used twice, but one running average cannot serve two inputs. "
            "Make a layer for each place; they may share `weight` and `bias`"
        )


class BatchStatistics:
    """Collects what the layers' backward passes observe in each micro-batch of a step."""

    def __init__(self, buffers: list[RunningAverage], comm: Communicator) -> None:
        self._buffers = [buffer for buffer in buffers if not buffer.frozen]
        self._comm = comm
        self._seen: dict[int, tuple[int, dict[RunningAverage, Array]]] = {}
        self.clear()

    def collect(self, micro_batch: int, examples: int) -> None:
        """After a backward pass through some or all of this rank's layers."""
        for buffer in self._buffers:
            _, seen = self._seen.setdefault(micro_batch, (examples, {}))
            require_one_use(buffer, len(buffer.observations))
            if buffer.observations:
                seen[buffer] = buffer.observations.pop()

    def update(self, count: int) -> None:
        """Collective. One row per micro-batch, added in their order, so that the number of ranks does not matter."""
        if not self._buffers:
            return
        rows = [
            examples
            * np.concatenate([[1.0], *(seen.get(b, b.data) for b in self._buffers)], dtype=np.float64)
            for examples, seen in self._seen.values()
        ]
        sums = ordered_sum(gather_in_order(np.array(rows), self._comm))
        examples, sums = sums[0], sums[1:]
        for buffer in self._buffers if examples else ():
            buffer.update(sums[: buffer.data.size] / examples, count)
            sums = sums[buffer.data.size :]

    def clear(self) -> None:
        self._seen.clear()
        for buffer in self._buffers:
            buffer.observations.clear()
